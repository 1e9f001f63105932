// The chart of one metric, whose values can be read by mouse, touch and keyboard.

const SHORTEST_DRAG = 6;
const redrawers = new WeakMap();

whenChanged(["range", "smoothing"], () => document.querySelectorAll("figure").forEach((own) => redrawers.get(own)?.()));

function readout(lines, step) {
  return lines.map((line) => {
    const at = nearest(line.steps, step, line.ends);
    const mean = smoothed(line)?.[at] ?? null;
    return html(
      "div",
      { title: printable(line.run.name) },
      swatch(line.run.colour),
      html("b", {}, valueText(line, at)),
      ` ${stepsText(line.steps[at], line.ends[at])}`,
      mean !== null && `, smoothed ${number(mean, 4)}`,
      shownRuns().length > 1 && `, ${line.run.name}`,
    );
  });
}

function remarks(line) {
  const { run, notFinite, count, metric } = line;
  const name = shownRuns().length > 1 ? `${run.name}: ` : "";
  const broken =
    notFinite && `Not a finite number at ${counted(notFinite.count, "step")}, first at step ${notFinite.from}.`;
  const why = /^train\/train_rollout_logprob_/.test(metric) ? " The others had no fresh token to compare." : "";
  const sparse = `Measured at ${count} of ${counted(run.step, "step")}.`;
  return [
    broken && html("p", { class: "note alarm" }, name, broken),
    isSparse(line) && html("p", { class: "remark" }, name, sparse, why),
  ];
}

/** A mouse reads by hovering and zooms by dragging. A finger reads by touching, and still scrolls the page. */
function followPointer(picture, selection, point) {
  let start = null;
  const xOf = (event) => {
    const box = picture.getBoundingClientRect();
    return Math.min(Math.max(((event.clientX - box.left) / box.width) * PLOT.width, PLOT.left), PLOT.right);
  };
  const select = (from, to) => filled(selection, { x: Math.min(from, to), width: Math.abs(to - from) }, []);
  picture.addEventListener("pointerdown", (event) => {
    start = event.pointerType === "mouse" && event.button === 0 ? xOf(event) : null;
    picture.setPointerCapture(event.pointerId);
    point(xToStep(xOf(event)));
  });
  picture.addEventListener("pointermove", (event) => {
    if (start !== null) select(start, xOf(event));
    point(xToStep(xOf(event)));
  });
  picture.addEventListener("pointerup", (event) => {
    if (start !== null && Math.abs(xOf(event) - start) >= SHORTEST_DRAG) zoomTo(xToStep(start), xToStep(xOf(event)));
    start = null;
    select(0, 0);
  });
  picture.addEventListener("dblclick", () => change("range", null));
}

function chart(metric, title) {
  const lines = linesOf(metric);
  const steps = stepsOf(lines);
  let place = steps.length - 1;
  const drawing = svg("g");
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
  const selection = svg("rect", { class: "selection", y: PLOT.top, height: PLOT.bottom - PLOT.top });
  const picture = svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}` }, drawing, selection, cursor);
  const values = html("div", { class: "readout" });
  // As a slider over the steps, it is read aloud at each move.
  const slider = { role: "slider", "aria-valuemin": steps[0], "aria-valuemax": steps.at(-1) };
  const plot = html("div", { class: "plot", tabindex: 0, "aria-label": `${metric} by step`, ...slider }, picture);
  const isInView = (step) => stepRange()[0] <= step && step <= stepRange()[1];

  function point(step) {
    const visible = steps.filter(isInView);
    place = visible.length ? steps.indexOf(visible[nearest(visible, step)]) : nearest(steps, step);
    filled(cursor, { x1: stepToX(steps[place]), x2: stepToX(steps[place]) }, []);
    replace(values, readout(lines, steps[place]));
    const spoken = [...values.children].map((own) => own.textContent).join("; ");
    filled(plot, { "aria-valuenow": steps[place], "aria-valuetext": spoken }, []);
  }
  function move(points) {
    const step = steps[Math.min(Math.max(place + points, 0), steps.length - 1)];
    if (!isInView(step)) zoomAround(step, 1);
    point(step);
  }
  function draw() {
    replace(drawing, drawPlot(metric, lines));
    point(steps[place]);
  }
  const leap = () => Math.ceil(steps.filter(isInView).length / 10) || 1;
  const actions = {
    ArrowLeft: () => move(-1),
    ArrowRight: () => move(1),
    PageDown: () => move(-leap()),
    PageUp: () => move(leap()),
    Home: () => move(-Infinity),
    End: () => move(Infinity),
    "+": () => zoomAround(steps[place], 0.5),
    "=": () => zoomAround(steps[place], 0.5),
    "-": () => zoomAround(steps[place], 2),
    0: () => change("range", null),
  };
  plot.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  });
  followPointer(picture, selection, point);
  // The keyboard has these in the chart itself, so Tab passes over them.
  const tool = (text, label, key) => button(text, label, actions[key], { tabindex: -1 });
  const tools = [
    tool("‹", "Previous step", "ArrowLeft"),
    tool("›", "Next step", "ArrowRight"),
    tool("+", "Zoom in", "+"),
    tool("−", "Zoom out", "-"),
    button("Table", `Table of ${metric}`, () => openValues(metric, lines, steps[place])),
  ];
  const caption = html("figcaption", {}, html("b", {}, title), html("code", {}, metric));
  const content = [caption, plot, values, lines.map(remarks), html("div", { class: "tools" }, tools)];
  const figure = html("figure", { class: "card", "data-metric": metric }, content);
  redrawers.set(figure, draw);
  draw();
  return figure;
}
