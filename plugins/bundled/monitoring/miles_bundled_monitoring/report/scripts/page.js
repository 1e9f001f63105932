// The page: its sections, under a header that stays in view.

function header(main) {
  const [links, legend, zoom] = [html("nav"), html("div", { class: "legend" }), html("span")];
  const link = ({ textContent: title }) => html("a", { href: `#${anchor(title)}` }, title);
  const drawLinks = () => replace(links, [...main.querySelectorAll("h2")].map(link));
  const key = (run) => html("span", {}, swatch(run.colour), run.name);
  const showAll = () => change("range", null);
  main.querySelector("#metric")?.addEventListener("input", drawLinks);
  whenChanged(["runs"], drawLinks);
  whenChanged(["runs"], () => replace(legend, allRuns.length > 1 && shownRuns().map(key)));
  whenChanged(["range"], () =>
    replace(zoom, view.range && button(`${stepsText(...view.range)} ×`, "Show all steps", showAll)),
  );
  const node = html("header", {}, html("div", { class: "top" }, html("h1", {}, "Miles report"), links, zoom), legend);
  // A link must not scroll its section under the header, whose height depends on the legend.
  const leaveRoom = () => (document.documentElement.style.scrollPaddingTop = `${node.offsetHeight + 8}px`);
  new ResizeObserver(leaveRoom).observe(node);
  return node;
}

function drawPage() {
  const main = html(
    "main",
    {},
    summary(),
    metricSections(),
    sectionView("Images", imageStrips()),
    sectionView("Episodes", episodeBrowser()),
    sectionView("Settings", settingsView()),
    html("footer", { class: "quiet" }, `Written ${report.written}. Run miles report again to bring it up to date.`),
  );
  document.title = `${printable(allRuns.map((run) => run.name).join(", "))} · Miles report`;
  document.body.append(header(main), main);
}

drawPage();
