"""The step waits for a DataLoader, or for preprocessing in the loop."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import networkx as nx

from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Mask, Profile
from flopsan.rules.rule import Claim, Rule
from flopsan.runtime.frames import NONE
from flopsan.runtime.recording import Setting

# Every job spends something on its input.
SMALLEST_SHARE = 0.05
# Outside a DataLoader, input is told by the libraries that it uses or by its function's name.
INPUT_LIBRARIES = (
    *(
        "PIL.",
        "cv2.",
        "imageio.",
        "skimage.",
        "albumentations.",
        "torchvision.transforms.",
        "torchvision.io.",
    ),
    *("librosa.", "soundfile.", "torchaudio.", "decord.", "av.", "h5py.", "datasets.", "webdataset."),
    *("tokenizers.", "tiktoken.", "sentencepiece.", "transformers.tokenization_", "transformers.image_"),
    *("transformers.processing_", "transformers.feature_extraction_"),
)
INPUT_FUNCTION = re.compile(
    r"__getitem__|preprocess|augment|collate|tokeni[sz]e|featuri[sz]e"
    r"|(get|next|make|load|fetch|read|sample|build|prepare)_\w*(batch|data|sample|image|example)"
    r"|(^|\.)(iter_)?batches$|(loader|dataset|stream)\.__(iter|next)__",
    re.IGNORECASE,
)


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    yield from _loaders(profile)
    yield from _preprocessing(profile)


def _loaders(profile: Profile) -> Iterator[Claim]:
    slices = profile.slices
    loading = slices["phase"].to_numpy() == "loader"
    readers = {stack: setting for setting in profile.settings("loader") for stack in setting.used_at}
    by_reader: dict[int, list[int]] = defaultdict(list)
    for stack in slices.loc[loading, "stack"].unique():
        by_reader[next((each for each in profile.chain(stack) if each in readers), NONE)].append(stack)
    for reader, stacks in by_reader.items():
        own = loading & slices["stack"].isin(stacks).to_numpy()
        inner = own & (slices["stack"].to_numpy() != reader)
        stack = (
            profile.costliest_stack(inner) if profile.cost_ns(inner) > profile.cost_ns(own) / 2 else reader
        )
        setting = readers.get(reader)
        related = [
            profile.place(reader),
            profile.place(setting.stack) if setting else None,
            *profile.callers(stack),
        ]
        advice = _advice(setting, profile.recording.machine.get("cores"))
        message = f"The step waits for the DataLoader{_library(profile, own)}. {advice}"
        yield Claim(own, profile.place(stack), message, related, smallest_share=SMALLEST_SHARE)


def _advice(loader: Setting | None, cores: int | None) -> str:
    if loader is None:
        return "Make a sample cheaper, or give it more workers."
    if not loader.facts["workers"]:
        return "It has no workers: make a sample cheaper, or set num_workers if there are spare cores."
    if cores and loader.facts["workers"] >= cores:
        return f"Its workers share {cores} cores with the job: make a sample cheaper, or try fewer workers."
    persist = "" if loader.facts["persistent"] else ", and keep them between epochs with persistent_workers"
    return f"With num_workers={loader.facts['workers']} it lags: make a sample cheaper, or add more{persist}."


def _preprocessing(profile: Profile) -> Iterator[Claim]:
    slices, samples = profile.slices, profile.samples
    outside = ((slices["phase"] == "other") & slices["state"].isin(("host", "idle"))).to_numpy()
    in_library = starts_with(samples["callee"], INPUT_LIBRARIES) | starts_with(
        samples["leaf"], INPUT_LIBRARIES
    )
    library_ns = samples[in_library].groupby("stack")["duration_ns"].sum()
    sampled_ns = samples.groupby("stack")["duration_ns"].sum()
    # A function that also runs the model is the step itself, whatever it is called.
    computing = slices.loc[slices["phase"].isin(("forward", "backward")), "host_stack"].unique()
    steppers = {_function(profile, each) for stack in computing for each in profile.chain(stack)}
    groups: dict[object, list[int]] = defaultdict(list)
    for stack in slices.loc[outside, "stack"].unique():
        functions = [_function(profile, each) for each in profile.chain(stack)]
        named = [each for each in functions if INPUT_FUNCTION.search(each[1]) and each not in steppers]
        if named:
            groups[named[-1]].append(stack)
        elif library_ns.get(stack, 0) > sampled_ns.get(stack, 0) / 2:
            groups[profile.place(stack)].append(stack)
    for stacks in groups.values():
        own = outside & slices["stack"].isin(stacks).to_numpy()
        stack = profile.costliest_stack(own)
        message = (
            f"The step waits while its input is prepared{_library(profile, own)}. Do this once beforehand, "
            "or in a DataLoader's workers."
        )
        yield Claim(own, profile.place(stack), message, profile.callers(stack), smallest_share=SMALLEST_SHARE)


def _function(profile: Profile, stack: int) -> tuple[str, str]:
    place = profile.place(stack)
    return (place.file, profile.source(place.file).symbol(place.line)) if place else ("", "")


def _library(profile: Profile, slices: Mask) -> str:
    packages = profile.library_calls(slices, "leaf").groupby(lambda name: name.partition(".")[0]).sum()
    known = [
        name for name, share in packages.items() if share > 0.5 and f"{name}.".startswith(INPUT_LIBRARIES)
    ]
    return f", mostly in {known[0]}" if known else ""


RULE = Rule("input-bound", "data loading", find)
