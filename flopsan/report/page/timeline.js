"use strict";
// Draws the lanes on one canvas. A frame costs about a rectangle for each pixel of a row, however many events there are.
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const canvas = byId("lanes"), pen = canvas.getContext("2d");
  const ROW = 16, GAP = 6, AXIS = 20, SHORTEST_NS = 1000;
  const view = { start: 0, length: data.length_ns };
  let lit = null, span = -1, chosen = null, width = 0, labels = 0, colours = {}, isDue = false;

  const rows = [];
  let height = AXIS;
  for (const lane of data.lanes) {
    const own = [];
    let start = 0;
    lane.starts.forEach((step, at) => {
      start += step;
      (own[lane.rows[at]] ??= []).push({ start, end: start + lane.durations[at], lane, at });
    });
    lane.top = height;
    for (const events of own.filter(Boolean)) rows.push({ events, top: (height += ROW) - ROW });
    lane.bottom = height;
    height += GAP;
  }

  function duration(ns, digits = 3) {
    const [size, unit] = ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : ns >= 1e3 ? [1e3, "µs"] : [1, "ns"];
    return `${+(ns / size).toPrecision(digits)} ${unit}`;
  }
  const across = (ns) => labels + ((ns - view.start) / view.length) * (width - labels);
  const moment = (x) => view.start + ((x - labels) / (width - labels)) * view.length;
  const text = (event, column) => data.texts[event.lane[column][event.at]];

  // The first of a row's events that ends after this moment.
  function firstAfter(events, ns) {
    let low = 0, high = events.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (events[middle].end <= ns) low = middle + 1; else high = middle;
    }
    return low;
  }

  function drawRow({ events, top }) {
    for (let at = firstAfter(events, view.start); at < events.length; ) {
      const event = events[at], left = Math.max(across(event.start), labels), size = Math.min(across(event.end), width) - left;
      if (left > width) break;
      pen.fillStyle = colours[text(event, "colours")] ?? colours.other;
      pen.globalAlpha = size < 1 ? 0.7 : 1;
      pen.fillRect(left, top, Math.max(size - (size > 3), 1), ROW - 1);
      pen.globalAlpha = 1;
      if (size > 30) {
        pen.fillStyle = "#14161a";
        pen.fillText(text(event, "names").slice(0, (size - 6) / 6.7), left + 3, top + 11.5);
      }
      at = size < 1 ? Math.max(at + 1, firstAfter(events, moment(left + 1))) : at + 1;
    }
  }

  function drawBusy(lane) {
    const bin = lane.length_ns / lane.busy.length;
    pen.fillStyle = colours[lane.sort === "gpu" ? "kernel" : "other"];
    lane.busy.forEach((percent, at) => {
      const left = Math.max(across(at * bin), labels), right = across((at + 1) * bin);
      pen.globalAlpha = percent / 200;
      if (percent && right > left && left < width) pen.fillRect(left, lane.top, right - left, ROW - 1);
    });
    pen.globalAlpha = 1;
  }

  // All but the finding's own stretches of time is veiled.
  function drawVeil(lane) {
    const flat = lit[lane.rank] ?? [], tall = lane.bottom - lane.top + GAP;
    let from = labels;
    for (let at = 0; at <= flat.length; at += 2) {
      const left = at < flat.length ? Math.min(across(flat[at]), width) : width;
      const right = at < flat.length ? Math.min(Math.max(across(flat[at + 1]), left + 1), width) : width;
      if (right <= from) continue;
      if (left > from && lane.sort !== "steps") {
        Object.assign(pen, { fillStyle: colours.ground, globalAlpha: 0.8 }).fillRect(from, lane.top, left - from, tall);
      }
      if (lane.sort === "steps") {
        const edge = Math.max(left, from);
        Object.assign(pen, { fillStyle: colours.hot, globalAlpha: 1 }).fillRect(edge, lane.bottom, right - edge, GAP - 2);
      }
      from = right;
    }
    pen.globalAlpha = 1;
  }

  function draw() {
    isDue = false;
    pen.clearRect(0, 0, width, height);
    const rough = (view.length * 110) / (width - labels), power = 10 ** Math.floor(Math.log10(rough));
    const tick = power * [1, 2, 5, 10].find((each) => each * power >= rough);
    for (let ns = Math.ceil(view.start / tick) * tick; across(ns) < width; ns += tick) {
      pen.fillStyle = colours.rule;
      pen.fillRect(across(ns), 0, 1, height);
      pen.fillStyle = colours.dim;
      pen.fillText(duration(ns, 10), across(ns) + 4, 13);
    }
    data.lanes.filter((lane) => lane.busy).forEach(drawBusy);
    rows.forEach(drawRow);
    if (lit) data.lanes.forEach(drawVeil);
    pen.fillStyle = colours.dim;
    for (const lane of data.lanes) pen.fillText(lane.title, 6, lane.top + 11.5, labels - 10);
    if (chosen) {
      const left = Math.max(across(chosen.event.start), labels), right = Math.min(across(chosen.event.end), width);
      pen.strokeStyle = colours.ink;
      if (right >= left) pen.strokeRect(left, chosen.row.top, Math.max(right - left, 1), ROW - 1);
    }
    Object.assign(canvas.dataset, { start: view.start, length: view.length });
  }

  function redraw() {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  }

  function show(start, length) {
    view.length = Math.min(Math.max(length, SHORTEST_NS), data.length_ns);
    view.start = Math.min(Math.max(start, 0), data.length_ns - view.length);
    redraw();
  }

  function zoom(factor, around = view.start + view.length / 2) {
    const length = Math.min(Math.max(view.length * factor, SHORTEST_NS), data.length_ns);
    show(around - ((around - view.start) * length) / view.length, length);
  }

  function layOut() {
    const style = getComputedStyle(document.documentElement), scale = Math.min(devicePixelRatio, 16000 / height);
    const names = "ground rule ink dim hot forward backward optimizer loader other kernel copy collective sync step";
    colours = Object.fromEntries(names.split(" ").map((name) => [name, style.getPropertyValue(`--${name}`)]));
    Object.setPrototypeOf(colours, null);
    canvas.style.height = `${height}px`;
    width = canvas.clientWidth;
    labels = Math.min(width / 4, 12 + 6.7 * Math.max(...data.lanes.map((lane) => lane.title.length)));
    Object.assign(canvas, { width: width * scale, height: height * scale });
    pen.scale(scale, scale);
    pen.font = "11px ui-monospace, Menlo, Consolas, monospace";
    draw();
  }

  function choose(row, event) {
    chosen = event ? { row, event } : null;
    const facts = event ? [duration(event.end - event.start), text(event, "places"), text(event, "names")] : [];
    byId("pointed").textContent = [...new Set(facts)].filter(Boolean).join("  ·  ");
    redraw();
  }

  function moveChoice(down, along) {
    const row = rows[chosen ? Math.min(Math.max(rows.indexOf(chosen.row) + down, 0), rows.length - 1) : 0];
    const from = chosen ? Math.max(chosen.event.start, view.start) : view.start;
    const at = chosen && !down ? row.events.indexOf(chosen.event) + along : firstAfter(row.events, from);
    const event = row.events[Math.min(Math.max(at, 0), row.events.length - 1)];
    if (event.end < view.start || event.start > view.start + view.length) show(event.start - view.length / 2, view.length);
    canvas.parentElement.scrollTop = row.top - canvas.parentElement.clientHeight / 2;
    choose(row, event);
  }

  function nextSpan() {
    const flat = Object.values(lit ?? {})[0];
    if (!flat) return;
    span = (span + 1) % (flat.length / 2);
    const length = flat[2 * span + 1] - flat[2 * span];
    show(flat[2 * span] - 2 * length, 5 * length);
  }

  function light(finding) {
    for (const each of document.querySelectorAll(".finding")) {
      each.classList.toggle("lit", each === finding);
      each.querySelector("button")?.setAttribute("aria-pressed", each === finding);
    }
    [lit, span] = [finding && data.spans[finding.dataset.finding], -1];
    byId("lit").textContent = finding ? `Lit: ${finding.querySelector("h3").textContent}` : "";
    if (finding) {
      show(0, data.length_ns);
      byId("timeline").scrollIntoView();
      canvas.focus({ preventScroll: true });
    }
    redraw();
  }

  for (const finding of document.querySelectorAll(".finding")) {
    finding.addEventListener("click", ({ target }) => {
      const isReading = target.closest("details, pre") || !getSelection().isCollapsed;
      if (finding.querySelector("button") && (target.closest("button") || !isReading)) {
        light(target.closest("button") && finding.classList.contains("lit") ? null : finding);
      }
    });
  }

  const keys = {
    "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), 0: () => show(0, data.length_ns),
    ArrowLeft: () => show(view.start - view.length / 5, view.length),
    ArrowRight: () => show(view.start + view.length / 5, view.length),
    ArrowUp: () => moveChoice(-1, 0), ArrowDown: () => moveChoice(1, 0),
    ",": () => moveChoice(0, -1), ".": () => moveChoice(0, 1), n: nextSpan, N: nextSpan, Escape: () => light(null),
  };
  canvas.addEventListener("keydown", (event) => {
    if (Object.hasOwn(keys, event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      keys[event.key]();
    }
  });
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-1, Math.min(1, event.deltaY / 150))), moment(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) show(moment(labels + event.deltaX), view.length);
    else return;
    event.preventDefault();
  }, { passive: false });
  let held = null;
  canvas.addEventListener("pointerdown", (event) => {
    held = moment(event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("lostpointercapture", () => (held = null));
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    if (held !== null) return show(view.start + held - moment(offsetX), view.length);
    const row = rows.find(({ top }) => top <= offsetY && offsetY < top + ROW);
    const event = offsetX > labels && row?.events[firstAfter(row.events, moment(offsetX - 1))];
    choose(row, event && event.start <= moment(offsetX + 1) ? event : null);
  });
  canvas.addEventListener("dblclick", () => {
    const length = chosen && chosen.event.end - chosen.event.start;
    if (chosen) show(chosen.event.start - length / 10, 1.2 * length);
  });
  byId("zoom-in").addEventListener("click", keys["+"]);
  byId("zoom-out").addEventListener("click", keys["-"]);
  byId("zoom-all").addEventListener("click", keys[0]);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", layOut);
  new ResizeObserver(() => canvas.clientWidth !== width && layOut()).observe(canvas.parentElement);
  layOut();
})();
