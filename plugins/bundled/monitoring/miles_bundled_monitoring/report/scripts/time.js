// The bars of where each run's time went.

const PHASES = [
  ["startup", "Starting", "#9aa3b2"],
  ["rollout", "Rollouts", "#4f86f0"],
  ["reward", "Rewards", "#e9b13c"],
  ["train", "Training", "#34b384"],
  ["publish", "Publishing", "#a183ee"],
  ["eval", "Evaluation", "#e57aa9"],
  ["overhead", "Overhead", "#667085"],
];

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
