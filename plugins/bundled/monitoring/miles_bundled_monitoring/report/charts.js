// A chart of one metric, with a line for each run, and the bars of where the time went.

const PLOT = { width: 300, height: 156, left: 42, right: 290, top: 10, bottom: 134 };
const PHASES = [
  ["startup", "Starting", "#9aa3b2"],
  ["rollout", "Rollouts", "#4f86f0"],
  ["reward", "Rewards", "#e9b13c"],
  ["train", "Training", "#34b384"],
  ["publish", "Publishing", "#a183ee"],
  ["eval", "Evaluation", "#e57aa9"],
  ["overhead", "Overhead", "#667085"],
];

/** Round values, from at or below `low` to at or above `high`. */
function ticks(low, high, wholeNumbers) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = high ? [Math.min(0, 2 * low), Math.max(0, 2 * high)] : [0, 1];
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const round = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5);
  const gap = wholeNumbers ? Math.max(1, round) : round;
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function linesOf(metric, runs) {
  return runs
    .filter((run) => Object.hasOwn(run.curves, metric))
    .map((run) => {
      const curve = run.curves[metric];
      const points = curve.points.map(([from, to, mean, low, high]) => ({ from, to, mean, low, high }));
      return { ...curve, run, points };
    });
}

const middle = (point) => (point.from + point.to) / 2;

function drawLine({ run, points }, x, y) {
  const path = (some, key) => some.map((point) => `${x(middle(point)).toFixed(1)},${y(point[key]).toFixed(1)}`);
  const band = [...path(points, "high"), ...path([...points].reverse(), "low")];
  const dot = (point) => svg("circle", { cx: x(middle(point)), cy: y(point.mean), r: 2.4, fill: run.colour });
  return [
    points.some((point) => point.to > point.from) && svg("polygon", { points: band.join(" "), fill: run.colour }),
    svg("polyline", { points: path(points, "mean").join(" "), stroke: run.colour }),
    points.length <= 12 && points.map(dot),
  ];
}

function readout(lines, step) {
  return lines.filter((line) => line.points.length).map(({ run, points }) => {
    const away = (point) => Math.abs(middle(point) - step);
    const { from, to, mean, low, high } = points.reduce((best, point) => (away(point) < away(best) ? point : best));
    const where = from === to ? `step ${from}` : `steps ${from}–${to}, from ${number(low)} to ${number(high)}`;
    return html("div", {}, swatch(run.colour), html("b", {}, number(mean, 4)), ` ${run.name}, ${where}`);
  });
}

function plot(metric, lines, lastStep) {
  const points = lines.flatMap((line) => line.points);
  const extreme = (pick, key) => points.reduce((best, point) => pick(best, point[key]), points[0][key]);
  const whole = points.every((point) => Number.isInteger(point.low) && Number.isInteger(point.high));
  // An axis from 0 keeps the noise in a timing from looking like a trend.
  const floor = Math.min(extreme(Math.min, "low"), metric.startsWith("perf/") ? 0 : Infinity);
  const levels = ticks(floor, extreme(Math.max, "high"), whole);
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `${metric} by step` },
    levels.map((level) => [
      svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }),
      svg("text", { x: PLOT.left - 6, y: y(level) + 3.5, "text-anchor": "end" }, number(level, 7)),
    ]),
    ticks(0, lastStep, true)
      .filter((step) => step <= lastStep)
      .map((step) => svg("text", { x: x(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, number(step, 7))),
    lines.map((line) => drawLine(line, x, y)),
    cursor,
  );
  const tip = html("div", { class: "tip" });
  picture.addEventListener("pointermove", (event) => {
    const box = picture.getBoundingClientRect();
    const at = Math.min(Math.max(((event.clientX - box.left) / box.width) * PLOT.width, PLOT.left), PLOT.right);
    filled(cursor, { x1: at, x2: at }, []);
    tip.classList.toggle("left", at > PLOT.width / 2);
    tip.replaceChildren(...readout(lines, ((at - PLOT.left) / (PLOT.right - PLOT.left)) * lastStep));
  });
  return html("div", { class: "plot" }, picture, tip);
}

function chart(metric, title, runs) {
  const lines = linesOf(metric, runs);
  const broken = ({ run, notFinite }) =>
    `${run.name}: not a finite number at ${counted(notFinite.count, "step")}, first at step ${notFinite.from}.`;
  return html(
    "figure",
    { class: "card", "data-metric": metric },
    html("figcaption", {}, html("b", {}, title), html("code", {}, metric)),
    lines.some((line) => line.points.length) && plot(metric, lines, Math.max(1, ...runs.map((run) => run.step))),
    lines.filter((line) => line.notFinite).map((line) => html("p", { class: "note" }, broken(line))),
  );
}

function timeBar(run, longest) {
  const total = sum(Object.values(run.seconds));
  const phases = PHASES.filter(([key]) => run.seconds[key]).map(([key, name, colour]) => {
    const seconds = run.seconds[key];
    return { seconds, colour, text: `${name} ${duration(seconds)} (${Math.round((100 * seconds) / total)}%)` };
  });
  const part = ({ seconds, colour, text }) =>
    html("i", { style: `width:${(100 * seconds) / longest}%;background:${colour}`, title: text });
  return html(
    "div",
    { class: "spent" },
    html("div", {}, html("b", {}, run.name), " ", html("span", { class: "quiet" }, duration(total))),
    html("div", { class: "bar" }, phases.map(part)),
    html("div", { class: "keys" }, phases.map(({ colour, text }) => html("span", {}, swatch(colour), text))),
  );
}

function timeBars(runs) {
  const timed = runs.filter((run) => Object.keys(run.seconds).length);
  const longest = Math.max(...timed.map((run) => sum(Object.values(run.seconds))));
  return timed.length > 0 && html("div", { class: "card wide" }, timed.map((run) => timeBar(run, longest)));
}
