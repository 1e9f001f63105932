// Choosing, searching and sorting the episodes.

const ALL_STEPS = "all";
const rewardOf = ({ episode }) => (episode.reward === null ? NaN : Number(episode.reward));
const stalenessOf = ({ episode, version }) =>
  spansOf(episode).reduce((most, s) => (s.trained && s.version >= 0 ? Math.max(most, version - s.version) : most), 0);
// Lower keys come first, and what is not a number comes last.
const ORDERS = {
  "As logged": () => 0,
  "Highest reward": (item) => -rewardOf(item),
  "Lowest reward": rewardOf,
  Longest: ({ episode }) => -episode.tokens,
  Shortest: ({ episode }) => episode.tokens,
  "Most turns": ({ episode }) => -sum(episode.turns.map((turn) => turn.leftOut ?? 1)),
  Stalest: (item) => -stalenessOf(item),
  "Not completed": ({ episode }) => Number(episode.status === "completed"),
  Row: ({ group }) => parseInt(group.row),
};

/** A search reads the cards themselves, so it finds whatever they show. It unfolds what holds the text. */
function holds(node, wanted) {
  const has = (own) => own.textContent.toLowerCase().includes(wanted);
  if (wanted) for (const fold of node.querySelectorAll("details")) fold.open = has(fold);
  return has(node);
}

function groupCards(run, steps, wanted, order) {
  const items = steps.flatMap(({ step, groups }) =>
    groups.flatMap((group) => {
      const [head, version] = [groupHead(group, step), run.trains ? step - 1 : 0];
      const isWanted = holds(head, wanted);
      return group.episodes
        .map((episode) => ({ group, head, episode, version, node: episodeView(episode, version, run.hasReward) }))
        .filter(({ node }) => holds(node, wanted) || isWanted);
    }),
  );
  const key = (item) => (Number.isNaN(order(item)) ? Infinity : order(item));
  const groups = new Map();
  for (const item of items.sort((one, other) => key(one) - key(other) || 0)) {
    groups.set(item.group, [...(groups.get(item.group) ?? []), item]);
  }
  const cards = [...groups].map(([group, own]) => {
    const count = html("p", { class: "remark" }, `${own.length} of the group's ${counted(group.size, "episode")}`);
    return html("div", { class: "card group" }, own[0].head, own.map(({ node }) => node), count);
  });
  return { cards, found: items.length };
}

function scopeText(source, steps, found, isSearch) {
  const total = (count) => sum(steps.map(count));
  const held = total(({ groups }) => sum(groups.map((group) => group.episodes.length)));
  const where = steps.length > 1 ? `these ${steps.length} steps` : `step ${steps[0].step}`;
  return (
    (isSearch ? `Found in ${found} of the ${held} here. ` : "") +
    `The page holds ${held} of the ${counted(total((own) => own.episodeCount), "episode")} of ${where}, from ` +
    `${total((own) => own.groups.length)} of ${counted(total((own) => own.groupCount), "group")}, always with the ` +
    `best and the worst. It holds ${source.steps.length} of ${counted(source.stepCount, "step")}; the run's ` +
    `${source.set === null ? "samples" : "evals"}/ folder has them all.`
  );
}

function episodeBrowser() {
  if (!allRuns.some((run) => run.episodes.length)) return false;
  // What the reader asked for outlives a run that lacks it.
  const asked = { run: null, set: null, step: Infinity };
  const [runChoice, setChoice, stepChoice] = ["run", "set", "step"].map((id) => html("select", { id }));
  const orderChoice = html("select", { id: "order" }, Object.keys(ORDERS).map((name) => html("option", {}, name)));
  const search = html("input", { id: "search", type: "search", placeholder: "Anything on a card" });
  const scope = html("p", { class: "quiet", id: "scope", role: "status" });
  const list = html("div", { class: "grid groups" });

  function offer(choice, name, values, chosen, text) {
    replace(choice, values.map((value) => html("option", {}, text(value))));
    choice.selectedIndex = values.indexOf(chosen);
    choice.parentElement.hidden = values.length < 2;
    choice.onchange = () => {
      asked[name] = values[choice.selectedIndex];
      draw();
    };
  }
  function draw() {
    const runs = shownRuns().filter((run) => run.episodes.length);
    controls.hidden = !runs.length;
    if (!runs.length) return [replace(scope, "No run with episodes is shown."), replace(list)];
    const run = runs.includes(asked.run) ? asked.run : runs[0];
    const source = run.episodes.find(({ set }) => set === asked.set) ?? run.episodes[0];
    const held = source.steps.map(({ step }) => step);
    if (asked.step === Infinity) asked.step = held.at(-1);
    const step = asked.step === ALL_STEPS ? ALL_STEPS : held[nearest(held, asked.step)];
    const setName = (set) => (set === null ? "Training" : `Evaluation on ${set}`);
    offer(runChoice, "run", runs, run, ({ name }) => name);
    offer(setChoice, "set", run.episodes.map(({ set }) => set), source.set, setName);
    offer(stepChoice, "step", [...held, ALL_STEPS], step, String);
    const steps = source.steps.filter((own) => step === ALL_STEPS || own.step === step);
    const wanted = search.value.toLowerCase();
    const { cards, found } = groupCards(run, steps, wanted, ORDERS[orderChoice.value]);
    const moved = step !== asked.step && `Step ${asked.step} is not here, so this is the nearest. `;
    replace(scope, allRuns.length > 1 && `${run.name}: `, moved, scopeText(source, steps, found, wanted !== ""));
    replace(list, cards);
  }
  const fields = { Run: runChoice, From: setChoice, Step: stepChoice, Order: orderChoice, Find: search };
  const controls = html("div", { class: "controls" }, Object.entries(fields).map((field) => labelled(...field)));
  orderChoice.addEventListener("change", draw);
  search.addEventListener("input", draw);
  whenChanged(["runs"], draw);
  return [controls, scope, list];
}
