// Which metric goes where, and the controls that all charts share.

// A metric goes to the first section that names it, or else to the first whose pattern it matches.
// Named and leading metrics, and the scores of evaluations, are in view. The rest are folded away.
const SECTIONS = [
  {
    title: "Reward and evaluation",
    pattern: /^(rollout\/reward|eval\/)/,
    leading: /^rollout\/reward\//,
    named: {
      "rollout/reward_mean": "Mean reward",
      "rollout/reward_std": "Spread of rewards",
      "rollout/zero_std_ratio": "Groups with equal rewards",
    },
  },
  {
    title: "Gap and staleness",
    about:
      "A gap compares the engine's log-probs with the trainer's. On the probe and on fresh tokens both have the same " +
      "weights, so it should stay flat. On stale tokens it shows how far the policy has moved since they were sampled.",
    pattern: /staleness|_logprob_|^train\/tis/,
    named: {
      "weights/probe_logprob_max_diff": "Gap on the probe",
      "train/stale_logprob_abs_diff": "Mean gap on stale tokens",
      "train/stale_logprob_max_diff": "Largest gap on stale tokens",
      "train/train_rollout_logprob_max_diff": "Largest gap on fresh tokens",
      "train/train_rollout_logprob_abs_diff": "Mean gap on fresh tokens",
      "rollout/staleness_max": "Largest staleness in steps",
      "rollout/fully_async/avg_staleness": "Mean staleness in steps",
      "train/tis_abs": "Distance of TIS weights from 1",
      "train/tis_clipfrac": "Share of TIS weights cut",
    },
  },
  {
    title: "Replies",
    pattern: /^rollout\/(response_len|tool_)/,
    leading: /^rollout\/tool_/,
    named: {
      "rollout/response_len/mean": "Mean length in tokens",
      "rollout/response_len/max": "Longest response, with observations",
      "rollout/truncated_ratio": "Share cut off",
      "rollout/entropy": "Entropy in nats",
      "rollout/turns": "Turns",
    },
  },
  {
    title: "Time",
    opening: timeBars,
    pattern: /^perf\//,
    named: {
      "perf/step_seconds": "Seconds a step",
      "perf/rollout_seconds": "Rollouts, with rewards",
      "perf/train_seconds": "Training",
      "perf/reward_seconds": "Rewards",
      "perf/publish_seconds": "Publishing",
      "perf/overhead_seconds": "Overhead",
      "perf/rollout_tokens_per_second": "Sampling speed",
      "perf/train_tokens_per_second": "Training speed",
      "perf/train_mfu": "FLOPs, against a timed matrix product",
    },
  },
  {
    title: "Training",
    pattern: /^train\//,
    leading: /^/,
    named: {
      "train/loss": "Loss",
      "train/grad_norm": "Gradient norm",
      "train/lr": "Learning rate",
      "train/pg_loss": "Policy loss",
      "train/pg_clipfrac": "Share clipped",
      "train/ppo_kl": "KL within a step",
      "train/kl_loss": "KL from the reference",
      "train/value_loss": "Critic's loss",
    },
  },
  { title: "Other metrics", pattern: /^/, named: {} },
];
// These get a chart even if they never change.
const ALWAYS_DRAWN = /^rollout\/(reward_mean|staleness_max|response_len\/mean)$|_logprob_(max|abs)_diff$/;
const SMOOTHINGS = [5, 11, 25, 51, 101];

const metricsOf = (runs) => [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort(byName);
const summarised = new Map(allRuns.flatMap((run) => run.changes.map(({ metric, title }) => [metric, title])));
const isScore = (metric) => metric.startsWith("eval/") && summarised.has(metric);

function sectionOf(metric) {
  const naming = SECTIONS.find((section) => Object.hasOwn(section.named, metric));
  return naming ?? SECTIONS.find((section) => section.pattern.test(metric));
}

function titleOf(metric) {
  const { named } = sectionOf(metric);
  if (Object.hasOwn(named, metric)) return named[metric];
  if (metric.startsWith("rollout/reward/")) return `Reward term ${metric.slice("rollout/reward/".length)}`;
  return summarised.get(metric) ?? metric.slice(metric.indexOf("/") + 1).replaceAll("_", " ");
}

/** A run's only reward term, or a pass@1 or graded mean that equals the score, would be the same chart again. */
function originalOf(metric) {
  const score = metric.replace(/-(pass@1|graded_mean|reward\/.*)$/, "");
  const other = metric.startsWith("rollout/reward/") ? "rollout/reward_mean" : score;
  const values = (name) => JSON.stringify(linesOf(name).map((line) => [line.run.name, line.strides, line.values]));
  return other !== metric && values(metric) === values(other) ? other : null;
}

/** Says why a metric is listed and not drawn, with what to list. It is null for a metric that gets a chart. */
function listing(metric) {
  const [lines, original] = [linesOf(metric), originalOf(metric)];
  if (ALWAYS_DRAWN.test(metric) || isScore(metric) || lines.some((line) => line.notFinite)) return null;
  if (original) return { reason: "The same as another chart", detail: [" = ", html("code", {}, original)] };
  if (!lines.every(isFlat)) return null;
  const once = lines.every((line) => line.count === 1);
  const value = (line) => [
    " ",
    shownRuns().length > 1 && swatch(line.run.colour),
    html("b", {}, exact(line.values[0])),
    once ? ` at step ${line.steps[0]}` : isSparse(line) && ` at ${line.count} of ${counted(line.run.step, "step")}`,
  ];
  return { reason: once ? "Measured once" : "Never changed", detail: lines.map(value) };
}

function listed(listings, search) {
  const item = ([metric, { detail }]) =>
    html("span", {}, button(html("code", {}, metric), `Draw ${metric}`, () => search(metric)), detail);
  return ["Never changed", "Measured once", "The same as another chart"].map((reason) => {
    const own = [...listings].filter(([, found]) => found?.reason === reason);
    return own.length > 0 && html("p", { class: "keys listed" }, `${reason}:`, own.map(item));
  });
}

function metricSection(section, metrics, isSearch, search) {
  const named = Object.keys(section.named);
  // The mean reward, the scores, the other named metrics, and the rest.
  const place = (metric) => (isScore(metric) ? 0.5 : named.includes(metric) ? named.indexOf(metric) : named.length);
  const own = metrics.filter((metric) => sectionOf(metric) === section).sort((one, other) => place(one) - place(other));
  if (!own.length) return false;
  const grid = (some, opening) => html("div", { class: "grid" }, opening, some.map((m) => chart(m, titleOf(m))));
  if (isSearch) return grid(own);
  const listings = new Map(own.map((metric) => [metric, listing(metric)]));
  const isBroken = (metric) => linesOf(metric).some((line) => line.notFinite);
  const leads = (m) => named.includes(m) || isScore(m) || section.leading?.test(m) || isBroken(m);
  const drawn = own.filter((metric) => !listings.get(metric));
  const more = drawn.filter((metric) => !leads(metric));
  return [
    section.about && html("p", { class: "quiet" }, section.about),
    grid(drawn.filter(leads), section.opening?.(shownRuns())),
    more.length > 0 && folded(counted(more.length, "more chart"), grid(more)),
    listed(listings, search),
  ];
}

function rangeControls() {
  const input = (label) => html("input", { type: "number", min: 0, "aria-label": label });
  const ends = [input("First step"), input("Last step")];
  const show = () => stepRange().forEach((step, index) => (ends[index].value = step));
  for (const end of ends) end.addEventListener("change", () => zoomTo(...ends.map(({ value }) => Number(value))));
  whenChanged(["range", "runs"], show);
  return html("span", {}, "Steps ", ends[0], " to ", ends[1]);
}

function metricSections() {
  const sections = html("div");
  const found = html("span", { class: "quiet", role: "status" });
  const query = html("input", { id: "metric", type: "search", placeholder: "Part of a name" });
  const widths = SMOOTHINGS.map((steps) => html("option", { value: steps }, `Mean of ${steps} steps`));
  const smoothing = html("select", { id: "smoothing" }, html("option", { value: 1 }, "None"), widths);

  function search(text) {
    query.value = text;
    query.dispatchEvent(new Event("input"));
    query.focus();
  }
  function draw() {
    const words = query.value.toLowerCase().split(/\s+/).filter(Boolean);
    const all = metricsOf(shownRuns());
    const metrics = all.filter((m) => words.every((word) => `${m} ${titleOf(m)}`.toLowerCase().includes(word)));
    const content = (section) => metricSection(section, metrics, words.length > 0, search);
    replace(sections, SECTIONS.map((section) => sectionView(section.title, content(section))));
    replace(found, words.length > 0 && `${metrics.length} of ${counted(all.length, "metric")}`);
  }
  query.addEventListener("input", draw);
  smoothing.addEventListener("change", () => change("smoothing", Number(smoothing.value)));
  whenChanged(["runs"], draw);
  const controls = [labelled("Find a metric", query), labelled("Smoothing", smoothing), rangeControls(), found];
  const help = "Drag across a chart to zoom. In a chart, ← and → go by one step, + and − zoom, and 0 shows all steps.";
  return metricsOf(allRuns).length > 0 && [
    html("div", { class: "controls" }, controls),
    html("p", { class: "quiet with-mouse" }, help),
    sections,
  ];
}
