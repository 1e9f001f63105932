// The providers and settings of the runs, and where they differ.

// A run saves only the settings that it reads, so one that is absent is as good as unset.
const isUnset = (value) => value === undefined || value === "null" || value === "[]";

function settingRows(runs, field, label) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run[field])))];
  const valueOf = (run, name) => (Object.hasOwn(run[field], name) ? run[field][name] : undefined);
  return names.map((name) => [label(name), ...runs.map((run) => valueOf(run, name))]);
}

function settingsView() {
  if (!allRuns.some((run) => Object.keys(run.settings).length)) return false;
  const content = html("div");
  whenChanged(["runs"], () => {
    const runs = shownRuns();
    const providers = settingRows(runs, "providers", (slot) => `${slot} (provider)`);
    const rows = [...providers, ...settingRows(runs, "settings", String)];
    const differing = rows.filter(([, ...values]) => !values.every(isUnset) && new Set(values).size > 1);
    const show = (some) =>
      table(["Setting", ...runs.map((run) => run.name)], some.map((row) => row.map((cell) => cell ?? "–")));
    const opening = differing.length ? "Where the runs differ:" : "The runs have the same providers and settings.";
    replace(
      content,
      runs.length > 1 && html("p", { class: "quiet" }, opening),
      differing.length > 0 && html("div", { id: "differences" }, show(differing)),
      folded("All providers and settings", show(rows)),
    );
  });
  return content;
}
