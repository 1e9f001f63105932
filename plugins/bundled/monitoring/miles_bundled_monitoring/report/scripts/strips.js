// The images that each prompt gave, in a strip by step.

function stripView(run, { set, prompt, stepCount, steps }) {
  const image = ({ part, reward }) =>
    html("div", {}, partView(part), reward !== null && html("div", { class: "remark" }, `reward ${reward}`));
  const cell = ({ step, count, images }) =>
    html(
      "div",
      { class: "cell", "data-step": step },
      keys(html("b", {}, `Step ${step}`), images.length < count && `${images.length} of ${count}`),
      images.map(image),
    );
  return html(
    "div",
    { class: "card strip" },
    keys(
      allRuns.length > 1 && html("b", {}, swatch(run.colour), run.name),
      html("span", {}, set === null ? "Training" : `Evaluation on ${set}`),
      html("span", {}, `${steps.length} of ${counted(stepCount, "step")}`),
    ),
    textView([prompt], "prompt"),
    html("div", { class: "cells" }, steps.map(cell)),
  );
}

function imageStrips() {
  if (!allRuns.some((run) => run.strips.prompts.length)) return false;
  const search = html("input", { id: "image-prompt", type: "search", placeholder: "Text in a prompt" });
  const list = html("div");

  function draw() {
    const runs = shownRuns().filter((run) => run.strips.prompts.length);
    const keyOf = ({ set, prompt }) => JSON.stringify([set, prompt]);
    const strips = runs
      .flatMap((run) => run.strips.prompts.map((strip) => ({ run, strip, key: keyOf(strip) })))
      .filter(({ strip }) => strip.prompt.toLowerCase().includes(search.value.toLowerCase()));
    // The runs' strips of one prompt stand together.
    const order = strips.map(({ key }) => key);
    strips.sort((one, other) => order.indexOf(one.key) - order.indexOf(other.key));
    const scope = `${strips.length} of ${counted(sum(runs.map((run) => run.strips.promptCount)), "prompt")}.`;
    replace(
      list,
      html("p", { class: "quiet", role: "status" }, scope, " The run's images/ folder has them all, at full size."),
      strips.map(({ run, strip }) => stripView(run, strip)),
    );
  }
  search.addEventListener("input", draw);
  whenChanged(["runs"], draw);
  return [html("div", { class: "controls" }, labelled("Find", search)), list];
}
