// The page's data, and what the reader has chosen to see of it.

const report = JSON.parse(document.getElementById("data").textContent);
const allRuns = report.runs.map((run, index) => ({ ...run, colour: runColour(index) }));
const view = { runs: allRuns, range: null, smoothing: 1 };
const listeners = [];

const shownRuns = () => view.runs;
const lastStep = () => Math.max(1, ...shownRuns().map((run) => run.step));
const stepRange = () => view.range ?? [0, lastStep()];

/** Calls `draw` now, and whenever one of these entries of `view` changes. */
function whenChanged(names, draw) {
  listeners.push({ names, draw });
  draw();
}

function change(name, value) {
  view[name] = value;
  for (const { names, draw } of listeners) if (names.includes(name)) draw();
}

/** All charts show the same steps. */
function zoomTo(one, other) {
  const from = Math.max(0, Math.min(Math.round(Math.min(one, other)), lastStep() - 1));
  const to = Math.min(lastStep(), Math.max(Math.round(Math.max(one, other)), from + 1));
  change("range", from === 0 && to === lastStep() ? null : [from, to]);
}

/** Shows about `factor` times as many steps, with this one as near the middle as the run allows. */
function zoomAround(step, factor) {
  const [from, to] = stepRange();
  const width = Math.min(lastStep(), Math.max(2, Math.round((to - from) * factor)));
  const start = Math.min(Math.max(0, Math.round(step - width / 2)), lastStep() - width);
  zoomTo(start, start + width);
}
