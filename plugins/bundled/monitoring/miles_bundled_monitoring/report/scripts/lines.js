// A line is one run's values of one metric. Its point number `at` covers `steps[at]` to `ends[at]`.

const linesByRun = new Map(allRuns.map((run) => [run, new Map()]));

function lineOf(metric, run) {
  const known = linesByRun.get(run);
  if (!known.has(metric)) {
    const curve = run.curves[metric];
    let step = 0;
    const steps = curve.strides.map((stride) => (step += stride));
    known.set(metric, { ends: steps, lows: curve.values, highs: curve.values, ...curve, steps, run, metric });
  }
  return known.get(metric);
}

function linesOf(metric) {
  return shownRuns().filter((run) => Object.hasOwn(run.curves, metric)).map((run) => lineOf(metric, run));
}

const isFlat = (line) => line.lows.every((low, at) => low === line.values[0] && line.highs[at] === low);
// Evaluations are meant to come only now and then.
const isSparse = (line) => line.count < line.run.step && !/^(eval\/|perf\/eval_)/.test(line.metric);

function placesInRange(line) {
  const [from, to] = stepRange();
  return [...line.steps.keys()].filter((at) => line.ends[at] >= from && line.steps[at] <= to);
}

/** Returns the place of the point that covers this step, or else of the nearest. */
function nearest(steps, step, ends = steps) {
  const away = (at) => Math.max(steps[at] - step, step - ends[at]);
  return steps.reduce((best, _, at) => (away(at) < away(best) ? at : best), 0);
}

/** Returns each point's mean with those around it, so that the curve does not lag. It is null if none has any. */
function smoothed(line) {
  if (line.smoothing !== view.smoothing) {
    const { steps, values } = line;
    const reach = (view.smoothing - 1) / 2;
    let [start, hasNeighbours] = [0, false];
    const means = steps.map((step, at) => {
      while (steps[start] < step - reach) start++;
      let [total, count] = [0, 0];
      for (let other = start; steps[other] <= step + reach; other++) {
        if (values[other] === null) continue;
        total += values[other];
        count++;
      }
      hasNeighbours ||= count > 1;
      return values[at] === null ? null : total / count;
    });
    Object.assign(line, { smoothing: view.smoothing, means: hasNeighbours ? means : null });
  }
  return line.means;
}

function valueText(line, at) {
  const isStretch = line.steps[at] < line.ends[at] && line.values[at] !== null;
  return exact(line.values[at]) + (isStretch ? ` (from ${exact(line.lows[at])} to ${exact(line.highs[at])})` : "");
}

const stepsOf = (lines) => [...new Set(lines.flatMap((line) => line.steps))].sort((one, other) => one - other);
