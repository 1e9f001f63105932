// Texts with images among them, and the turns of a conversation.

function imageView(digest) {
  const { source, width, height, note } = report.images[digest];
  if (note) return partView({ note });
  const size = `${width} × ${height} pixels`;
  const kind = Math.max(width, height) < 96 ? "tiny" : "";
  const image = html("img", { src: source, alt: `An image of ${size}`, class: kind });
  const holder = button(image, `Enlarge or shrink an image of ${size}`, () => holder.classList.toggle("large"));
  return filled(holder, { class: "image", "data-digest": digest }, []);
}

function partView(part) {
  if (typeof part === "string") return part;
  return part.image ? imageView(part.image) : html("span", { class: "absent" }, part.note);
}

function textView(parts, kind = "") {
  return parts.length > 0 && html("pre", { class: kind }, parts.map(partView));
}

function turnView(turn) {
  if (turn.leftOut) return html("p", { class: "gap" }, `[… ${counted(turn.leftOut, "turn")} left out …]`);
  return html(
    "div",
    { class: "turn", "data-role": turn.role },
    keys(html("b", {}, turn.role), turn.name || null, turn.failed && html("span", { class: "flag" }, "error")),
    turn.thinking !== "" && folded("Thinking", textView([turn.thinking])),
    textView(turn.parts),
    turn.calls.map((call) => textView([call], "call")),
  );
}
