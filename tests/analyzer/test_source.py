import pytest

from flopsan.analyzer.structure import Span, parse_source, read_sources

SOURCE = """# coding: {coding}
class Model:
    @decorated
    def forward(self, xs):  # é
        for x in (
            xs
        ):
            y = f(x,
                  1)
\x0c
        return y
"""


@pytest.mark.parametrize(
    ("coding", "saved_as", "newline"),
    [("utf-8", "utf-8", "\n"), ("utf-8", "utf-8-sig", "\r\n"), ("latin-1", "latin-1", "\r\n")],
)
def test_structure_is_read_however_the_file_was_saved(coding, saved_as, newline):
    source = parse_source(SOURCE.format(coding=coding).replace("\n", newline).encode(saved_as))
    assert (source.statement(9), source.statement(6)) == (Span(8, 9), Span(5, 7))
    assert (source.symbol(11), source.symbol(2)) == ("Model.forward", "<module>")
    assert [loop.header for loop in source.loops_around(8)] == ["for x in ( xs )"]
    assert source.lines[3].endswith("# é")
    assert source.lines[10] == "        return y"


def test_an_unreadable_file_is_a_warning_and_keeps_its_line_numbers(tmp_path):
    (tmp_path / "bad.py").write_text("def (")
    sources, warnings = read_sources(tmp_path, ["bad.py", "gone.py"])
    assert sources["bad.py"].statement(7) == Span(7, 7)
    assert ["bad.py" in warnings[0], "gone.py" in warnings[1]] == [True, True]
