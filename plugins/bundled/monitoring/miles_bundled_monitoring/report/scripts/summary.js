// The top of the page: whether each run learnt, and what went wrong in it.

const FINDINGS = {
  rose: "Rose",
  fell: "Fell",
  unclear: "No clear change",
  "too few steps": "Too few steps to tell",
  "too few rows": "Too few rows to tell",
  "not finite": "Not finite at the end",
};
const MOST_NAMED = 5;

function changeView({ metric, title, windows, finding }) {
  // Equal values scatter only by rounding.
  const noise = ({ mean, error }) => number(error < 1e-12 * Math.abs(mean) ? 0 : error, 2);
  const mean = (own) => number(own.mean) + (own.error === null ? "" : ` ± ${noise(own)}`);
  const isClear = finding === "rose" || finding === "fell";
  const isBetter = (finding === "rose") !== (metric === "train/nll");
  const tone = finding === "not finite" ? "worse" : isClear ? (isBetter ? "better" : "worse") : "";
  const amount = isClear && ` by ${number(Math.abs(windows[1].mean - windows[0].mean))}`;
  return html(
    "div",
    { class: "change", "data-change": metric },
    html("div", { class: "quiet" }, title),
    html("b", { class: `finding ${tone}` }, FINDINGS[finding], amount),
    html("div", {}, windows.map(mean).join(" → ")),
    html("div", { class: "remark" }, windows.map(({ first, last }) => stepsText(first, last)).join(" → ")),
  );
}

function notFiniteAlarm(run) {
  const broken = Object.entries(run.curves).filter(([, curve]) => curve.notFinite);
  broken.sort(([, one], [, other]) => one.notFinite.from - other.notFinite.from);
  if (!broken.length) return false;
  const names = broken.slice(0, MOST_NAMED).map(([metric]) => metric).join(", ");
  const rest = broken.length > MOST_NAMED && ` and ${broken.length - MOST_NAMED} more`;
  const opening = html("b", {}, `Metrics became NaN or infinite at step ${broken[0][1].notFinite.from}: `);
  return html("p", { class: "note alarm" }, opening, names, rest);
}

function warningsView({ count, shown }) {
  const item = ({ step, lastStep: last, message, count: times }) =>
    html(
      "li",
      {},
      html("b", {}, step ? `After step ${step}` : "Before step 1 ended"),
      times > 1 && ` (${times} like it${last > step ? `, the last after step ${last}` : ""})`,
      `: ${message}`,
    );
  if (!count) return false;
  const title = (shown.length < count ? `${shown.length} of ` : "") + counted(count, "warning");
  const list = folded(title, html("ul", {}, shown.map(item)));
  // Unfolded, they would push the runs that are being compared apart.
  list.open = allRuns.length === 1 && count <= MOST_NAMED;
  return filled(list, { class: "note warnings" }, []);
}

function runSummary(run) {
  const box = html("input", { type: "checkbox", checked: "", style: `accent-color:${run.colour}` });
  box.addEventListener("change", () => {
    change("runs", allRuns.filter((own) => (own === run ? box.checked : shownRuns().includes(own))));
    if (view.range) zoomTo(...view.range);
  });
  const seconds = sum(Object.values(run.seconds));
  const facts = [
    run.model,
    run.plannedSteps ? `step ${run.step} of ${run.plannedSteps}` : counted(run.step, "step"),
    seconds > 0 && duration(seconds),
    run.resumedAfter.length > 0 && `resumed after step ${run.resumedAfter.join(", ")} (dashed in the charts)`,
  ];
  const name = html("label", {}, allRuns.length > 1 ? box : swatch(run.colour), html("b", {}, run.name));
  const notes = [...(run.step ? [] : ["No step has finished yet."]), ...run.notes];
  const heading = html("div", {}, name, keys(facts.filter(Boolean).map((fact) => html("span", {}, fact))));
  const alerts = [notFiniteAlarm(run), warningsView(run.warnings), notes.map((n) => html("p", { class: "note" }, n))];
  return html("div", { class: "run" }, html("div", { class: "changes" }, heading, run.changes.map(changeView)), alerts);
}

function summary() {
  const about =
    "Each figure is a mean ± its standard error. A change is clear if noise alone would make one as large less " +
    "than once in 100 runs.";
  const explanation = allRuns.some((run) => run.changes.length) && html("p", { class: "remark" }, about);
  return html("section", { id: "summary" }, html("div", { class: "card" }, allRuns.map(runSummary)), explanation);
}
