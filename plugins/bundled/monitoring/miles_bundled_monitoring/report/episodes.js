// The browser of episodes.

/** Tokens are coloured by how many steps their weights lag behind the `version` being trained. */
function markOf(span, version) {
  if (span.leftOut) return { kind: "gap", name: "left out" };
  if (!span.trained) return { kind: "masked", name: "not trained on" };
  if (span.version < 0) return { kind: "data", name: "from the data" };
  const lag = version - span.version;
  const name = `weights v${span.version}${lag > 0 ? `, ${counted(lag, "step")} stale` : ""}`;
  return { kind: `lag${Math.min(Math.max(lag, 0), 3)}`, name };
}

function segmentView({ context, spans }, version) {
  const marked = spans.map((span) => ({ ...span, ...markOf(span, version) }));
  const attributes = (span) => ({ class: span.kind, title: `${counted(span.tokens, "token")}, ${span.name}` });
  if (spans.some((span) => span.text === null)) {
    const part = (span) => html("i", { ...attributes(span), style: `flex:${span.tokens}` });
    return html("div", { class: "bar" }, marked.map(part));
  }
  const text = (span) => (span.leftOut ? `[… ${counted(span.tokens, "token")} left out …]` : span.text);
  return [
    context !== null && html("details", {}, html("summary", {}, "Rewritten context"), html("pre", {}, context)),
    html("pre", { class: "response" }, marked.map((span) => html("span", attributes(span), text(span)))),
  ];
}

function episodeView(episode, version, hasReward) {
  const marks = new Map();
  for (const span of episode.segments.flatMap((segment) => segment.spans)) {
    const { kind, name } = markOf(span, version);
    marks.set(name, { kind, tokens: (marks.get(name)?.tokens ?? 0) + span.tokens });
  }
  const key = ([name, { kind, tokens }]) =>
    html("span", {}, html("i", { class: `swatch ${kind}` }), name, marks.size > 1 && `: ${counted(tokens, "token")}`);
  const leftOut = episode.segmentsLeftOut;
  return html(
    "div",
    { class: "episode" },
    html(
      "div",
      { class: "keys" },
      hasReward && html("b", {}, `reward ${episode.reward}`),
      episode.terms.length > 1 && html("span", {}, episode.terms.join(", ")),
      html("span", {}, counted(episode.tokens, "token")),
      episode.status !== "completed" && html("span", { class: "flag" }, episode.status),
      [...marks].map(key),
    ),
    episode.segments.map((segment) => segmentView(segment, version)),
    episode.response !== undefined && html("pre", { class: "response" }, episode.response),
    leftOut > 0 && html("p", { class: "quiet" }, `${counted(leftOut, "segment")} left out.`),
  );
}

function textOf(episode) {
  return episode.response ?? episode.segments.flatMap((segment) => segment.spans.map((span) => span.text)).join("");
}

function groupView(group, version, run, wanted) {
  const holds = (text) => (text ?? "").toLowerCase().includes(wanted);
  const episodes = group.episodes.filter((episode) => holds(group.prompt) || holds(textOf(episode)));
  if (!episodes.length) return null;
  return html(
    "div",
    { class: "card group" },
    html(
      "div",
      { class: "keys" },
      html("b", {}, `Row ${group.row}`),
      group.label !== null && html("span", {}, "label ", html("code", {}, group.label)),
      html("span", {}, `${episodes.length} of ${counted(group.size, "episode")}`),
    ),
    group.prompt !== null && html("pre", { class: "prompt" }, group.prompt),
    episodes.map((episode) => episodeView(episode, version, run.hasReward)),
  );
}

function episodeBrowser(allRuns) {
  const runs = allRuns.filter((run) => run.episodes.steps.length);
  if (!runs.length) return false;
  const runChoice = html("select", { id: "run" }, runs.map((run) => html("option", {}, run.name)));
  const stepChoice = html("select", { id: "step" });
  const search = html("input", { id: "search", type: "search", placeholder: "Text in this step's episodes" });
  const scope = html("p", { class: "quiet" });
  const list = html("div", { class: "grid groups" });

  function show() {
    const run = runs[runChoice.selectedIndex];
    const { step, groups } = run.episodes.steps[stepChoice.selectedIndex];
    const version = run.trains ? step - 1 : 0;
    const views = groups.map((group) => groupView(group, version, run, search.value.toLowerCase())).filter(Boolean);
    list.replaceChildren(...(views.length ? views : [html("p", {}, "No episode here holds that text.")]));
  }
  function chooseRun() {
    const { steps, stepCount, limits } = runs[runChoice.selectedIndex].episodes;
    stepChoice.replaceChildren(...steps.map(({ step }) => html("option", {}, step)));
    stepChoice.selectedIndex = steps.length - 1;
    scope.textContent =
      `This page holds ${steps.length} of ${counted(stepCount, "step")}, each with its first ${limits.groups} groups ` +
      `and their first ${limits.episodes} episodes at most. All trained episodes are in the run's samples/ folder.`;
    show();
  }
  runChoice.addEventListener("change", chooseRun);
  stepChoice.addEventListener("change", show);
  search.addEventListener("input", show);
  chooseRun();
  const controls = [runs.length > 1 && html("label", {}, "Run ", runChoice), html("label", {}, "Step ", stepChoice)];
  return [html("div", { class: "controls" }, controls, html("label", {}, "Find ", search)), scope, list];
}
