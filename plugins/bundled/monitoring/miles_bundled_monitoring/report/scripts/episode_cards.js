// The card of a group, and each episode on it.

/** Tokens are coloured by how many steps their weights lag behind the `version` being trained. */
function markOf(span, version) {
  if (span.leftOut) return { kind: "gap", name: "left out" };
  if (!span.trained) return { kind: "masked", name: "not trained on" };
  if (span.version < 0) return { kind: "data", name: "from the data" };
  const lag = version - span.version;
  const name = `weights v${span.version}${lag > 0 ? `, ${counted(lag, "step")} stale` : ""}`;
  return { kind: `lag${Math.min(Math.max(lag, 0), 3)}`, name };
}

function segmentView({ context, spans }, episode, version) {
  const marked = spans.map((span) => ({ ...span, ...markOf(span, version) }));
  const attributes = (span) => ({ class: span.kind, title: `${counted(span.tokens, episode.unit)}, ${span.name}` });
  const rewritten = context.length > 0 && folded("Rewritten context", textView(context));
  if (episode.response) {
    const part = (span) => html("i", { ...attributes(span), style: `flex:${span.tokens}` });
    const images = textView(spans.flatMap((span) => span.parts ?? []));
    return [rewritten, html("div", { class: "bar" }, marked.map(part)), images];
  }
  const text = (span) => (span.leftOut ? `[… ${counted(span.tokens, "token")} left out …]` : span.parts.map(partView));
  const response = marked.map((span) => html("span", attributes(span), text(span)));
  return [rewritten, html("pre", { class: "response" }, response)];
}

const spansOf = (episode) => episode.segments.flatMap((segment) => segment.spans);

function markKeys(episode, version) {
  const marks = new Map();
  for (const span of spansOf(episode)) {
    const { kind, name } = markOf(span, version);
    marks.set(name, { kind, tokens: (marks.get(name)?.tokens ?? 0) + span.tokens });
  }
  const amount = (tokens) => marks.size > 1 && `: ${counted(tokens, episode.unit)}`;
  return [...marks].map(([name, { kind, tokens }]) =>
    html("span", {}, html("i", { class: `swatch ${kind}` }), name, amount(tokens)),
  );
}

function episodeView(episode, version, hasReward) {
  const { turns, segmentsLeftOut: leftOut } = episode;
  const text = [
    episode.segments.map((segment) => segmentView(segment, episode, version)),
    episode.response && textView(episode.response, "response"),
    leftOut > 0 && html("p", { class: "quiet" }, `${counted(leftOut, "segment")} left out.`),
  ];
  return html(
    "div",
    { class: "episode" },
    keys(
      hasReward && html("b", { class: "reward" }, episode.reward === null ? "no reward" : `reward ${episode.reward}`),
      episode.rank && html("span", { class: `rank ${episode.rank}` }, `${episode.rank} of the step`),
      episode.terms.length > 1 && html("span", {}, episode.terms.join(", ")),
      html("span", {}, `episode ${episode.index}`),
      html("span", { class: "length" }, counted(episode.tokens, episode.unit)),
      episode.status !== "completed" && html("span", { class: "flag" }, episode.status),
      markKeys(episode, version),
    ),
    episode.error !== "" && html("p", { class: "note" }, episode.error),
    turns.length ? [turns.map(turnView), folded("As one text", text)] : text,
  );
}

function groupHead(group, step) {
  const prompt = textView(group.prompt, "prompt");
  return html(
    "div",
    {},
    keys(
      html("b", {}, `Row ${group.row}`),
      html("span", {}, `step ${step}`),
      group.label !== null && html("span", {}, "label ", html("code", {}, group.label)),
    ),
    group.opening.length ? [group.opening.map(turnView), prompt && folded("The prompt as one text", prompt)] : prompt,
  );
}
