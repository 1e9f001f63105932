// Drawing lines over a range of steps.

const PLOT = { width: 300, height: 156, left: 46, right: 290, top: 10, bottom: 134 };
const MOST_DOTS = 24;

/** Round values, from at or below `low` to at or above `high`. */
function ticks(low, high, wholeNumbers) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = high ? [Math.min(0, 2 * low), Math.max(0, 2 * high)] : [0, 1];
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const round = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5);
  const gap = wholeNumbers ? Math.max(1, round) : round;
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

/** Of the points in one column of the picture, only the first, the lowest, the highest and the last can be seen. */
function thinned(points) {
  const kept = [];
  for (let start = 0, end = 0; start < points.length; start = end) {
    let [low, high] = [start, start];
    for (; end < points.length && points[end][0] - points[start][0] < 0.5; end++) {
      if (points[end][1] < points[low][1]) low = end;
      if (points[end][1] > points[high][1]) high = end;
    }
    for (const at of new Set([start, Math.min(low, high), Math.max(low, high), end - 1])) kept.push(points[at]);
  }
  return kept;
}

/** Splits the places wherever the value is not finite, so that no line is drawn across them. */
function unbroken(places, values) {
  const pieces = [[]];
  for (const at of places) {
    if (values[at] !== null) pieces.at(-1).push(at);
    else if (pieces.at(-1).length) pieces.push([]);
  }
  return pieces.filter((piece) => piece.length);
}

function drawLine(line, places, x, y) {
  const { colour } = line.run;
  const middle = (at) => x((line.steps[at] + line.ends[at]) / 2);
  const path = (piece, values) =>
    thinned(piece.map((at) => [middle(at), y(values[at])]))
      .map((point) => point.map((value) => value.toFixed(1)).join())
      .join(" ");
  const band = (piece) => `${path(piece, line.highs)} ${path(piece, line.lows).split(" ").reverse().join(" ")}`;
  const dot = (at) => svg("circle", { cx: middle(at), cy: y(line.values[at]), r: 2.2, fill: colour });
  const means = smoothed(line);
  const drawPiece = (piece) => [
    line.lows !== line.values && svg("polygon", { points: band(piece), fill: colour }),
    svg("polyline", { points: path(piece, line.values), stroke: colour, class: means ? "faint" : "" }),
    means && svg("polyline", { points: path(piece, means), stroke: colour, class: "smoothed" }),
    (places.length <= MOST_DOTS || piece.length === 1) && piece.map(dot),
  ];
  const broken = new Set(places.filter((at) => line.values[at] === null).map((at) => Math.round(middle(at))));
  const mark = (left) => svg("rect", { class: "broken", x: left - 1, y: PLOT.top - 6, width: 2, height: 6 });
  return [unbroken(places, line.values).map(drawPiece), [...broken].map(mark)];
}

function levelsOf(metric, lines, places) {
  // An axis from 0 keeps the noise in a timing from looking like a trend.
  let [low, high, whole] = [metric.startsWith("perf/") ? 0 : Infinity, -Infinity, true];
  lines.forEach((line, index) => {
    for (const at of places[index].filter((at) => line.values[at] !== null)) {
      [low, high] = [Math.min(low, line.lows[at]), Math.max(high, line.highs[at])];
      whole &&= Number.isInteger(line.lows[at]) && Number.isInteger(line.highs[at]);
    }
  });
  return high < low ? [0, 1] : ticks(low, high, whole);
}

function stepToX(step, [from, to] = stepRange()) {
  return PLOT.left + ((PLOT.right - PLOT.left) * (Math.min(Math.max(step, from), to) - from)) / (to - from);
}

function xToStep(x) {
  const [from, to] = stepRange();
  return from + (to - from) * Math.min(Math.max((x - PLOT.left) / (PLOT.right - PLOT.left), 0), 1);
}

function drawPlot(metric, lines) {
  const range = stepRange();
  const [from, to] = range;
  const places = lines.map(placesInRange);
  const levels = levelsOf(metric, lines, places);
  const y = (value) => {
    const share = (value - levels[0]) / (levels.at(-1) - levels[0]);
    return PLOT.bottom - (PLOT.bottom - PLOT.top) * Math.min(Math.max(share, 0), 1);
  };
  const resume = (run, step) =>
    svg("path", { class: "resume", d: `M${stepToX(step)} ${PLOT.top}V${PLOT.bottom}`, stroke: run.colour });
  return [
    levels.map((level) => [
      svg("line", { class: "level", x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }),
      svg("text", { x: PLOT.left - 6, y: y(level) + 3.5, "text-anchor": "end" }, number(level, 7)),
    ]),
    ticks(from, to, true)
      .filter((step) => from <= step && step <= to)
      .map((step) => svg("text", { x: stepToX(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, number(step, 7))),
    lines.map(({ run }) => run.resumedAfter.filter((at) => from <= at && at < to).map((at) => resume(run, at + 0.5))),
    lines.map((line, index) => drawLine(line, places[index], (step) => stepToX(step, range), y)),
  ];
}
