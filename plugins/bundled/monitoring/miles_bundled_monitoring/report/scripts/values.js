// The table of a chart's values.

const ROWS_A_PAGE = 100;

/** Opens the values of the steps in view, at the rows around `step`. */
function openValues(metric, lines, step) {
  const cells = lines.map((line) => new Map(placesInRange(line).map((at) => [line.steps[at], at])));
  const steps = stepsOf(cells.map((own) => ({ steps: [...own.keys()] })));
  const within = (row) => Math.max(0, Math.min(row, steps.length - ROWS_A_PAGE));
  let start = within(nearest(steps, step) - ROWS_A_PAGE / 2);
  const body = html("div");
  const place = html("span", { class: "quiet", role: "status" });
  const turn = (pages) => () => {
    start = within(start + pages * ROWS_A_PAGE);
    draw();
  };
  const cell = (line, at) => {
    if (at === undefined) return "–";
    return valueText(line, at) + (line.steps[at] < line.ends[at] ? ` up to step ${line.ends[at]}` : "");
  };

  function draw() {
    const shown = steps.slice(start, start + ROWS_A_PAGE);
    const rows = shown.map((own) => [own, ...lines.map((line, index) => cell(line, cells[index].get(own)))]);
    replace(body, table(["Step", ...lines.map((line) => line.run.name)], rows));
    replace(place, `Rows ${Math.min(start + 1, steps.length)}–${start + shown.length} of ${steps.length}`);
  }
  const pages = [button("‹", "Earlier rows", turn(-1)), button("›", "Later rows", turn(1))];
  const close = button("Close", "Close", () => dialog.close());
  const head = html("div", { class: "controls" }, html("code", {}, metric), place, steps.length > ROWS_A_PAGE && pages, close);
  const dialog = html("dialog", { "aria-label": `Values of ${metric}` }, head, body);
  dialog.addEventListener("close", () => dialog.remove());
  draw();
  document.body.append(dialog);
  dialog.showModal();
}
