// Bars, and lines between tokens.

/**
 * Each bar is { label, value, text, part, pick }. A `part` of the model lends its colour.
 * The scale goes at least as far as `reach`.
 */
const bars = (items, reach = 0) => (canvas, width) => {
  const { rem } = look;
  const [size, gap] = [0.85 * rem, 0.5 * rem];
  const pitch = (items.length > 16 ? 1.2 : 1.75) * rem;
  const left = Math.min(widest(items.map((item) => item.label), size), 0.45 * width) + 0.6 * rem;
  const room = width - left - widest(items.map((item) => item.text), size) - 0.6 * rem;
  const largest = Math.max(reach, ...items.map((item) => item.value).filter(Number.isFinite)) || 1;
  const pen = penFor(canvas, width, items.length * pitch);
  items.forEach(({ label, value, text, part }, index) => {
    const y = (index + 0.5) * pitch;
    const length = Math.max(1, room * Math.min(1, value / largest));
    pen.fillStyle = look.of(partColour(part ?? "accent"));
    pen.beginPath();
    pen.roundRect(left, y - 0.3 * pitch, length, 0.6 * pitch, 0.15 * rem);
    pen.fill();
    write(pen, label, left - gap, y, { size, align: "right", room: left - gap });
    write(pen, text, left + length + 0.4 * rem, y, { size, align: "left", colour: look.muted });
  });
  return {
    rows: items.length,
    columns: 1,
    placeOf: (row) => ({ x: 0, y: row * pitch, width, height: pitch }),
    cellAt: (x, y) => (items[Math.floor(y / pitch)] ? [Math.floor(y / pitch), 0] : null),
    describe: (row) => `${items[row].label}  ${items[row].text}`,
    pick: items[0]?.pick && ((row) => items[row].pick()),
  };
};

/** The likeliest tokens at one position. */
function guessBars(ids, probabilities, reach) {
  const bar = (value, rank) => ({ label: data.names[ids[rank]], value, text: percent(value) });
  return bars(probabilities.map(bar), reach);
}

/** A check's largest difference for each kind of step. `differences` are [step, text] pairs. */
function differenceBars(differences, verdictOf) {
  const worst = new Map();
  for (const [name, written] of differences) {
    const step = stepsByName.get(name);
    const [label, value] = [told(step).title, written === "inf" ? Infinity : Number(written)];
    if (!(value > (worst.get(label)?.value ?? -1))) continue;
    const text = value ? withMinus(value.toExponential(1)) : "0";
    worst.set(label, { label, value, text, part: verdictOf(name) === "failed" ? "bad" : step.part });
  }
  return bars([...worst.values()]);
}

/** Queries on the left, keys on the right, and a line as strong as the weight between them. */
const links = (map) => (canvas, width) => {
  const { rem } = look;
  const sides = [map.rowLabels.slice(0, map.rows), map.columnLabels.slice(0, map.columns)];
  const longest = Math.max(map.rows, map.columns);
  const pitch = clamp((21 * rem) / longest, 0.75 * rem, 2.8 * rem);
  const size = Math.min((width > 30 * rem ? 1.05 : 0.85) * rem, 0.85 * pitch);
  const height = longest * pitch;
  const margins = sides.map((labels) => Math.min(0.38 * width, 1.1 * widest(labels, size)) + rem);
  const [start, end] = [margins[0], width - margins[1]];
  const level = (index, side) => height / 2 + (index - (sides[side].length - 1) / 2) * pitch;
  const nearest = (index, side) => [Math.min(index, sides[side].length - 1), side];
  const lines = cellsOf(map).filter((cell) => map.at(...cell) >= 0.01);
  let painted;

  /** `focus` is [index, side] for the lines of one token alone. */
  function paint(focus) {
    if (painted === String(focus)) return;
    painted = String(focus);
    const pen = penFor(canvas, width, height);
    pen.strokeStyle = look.accent;
    for (const cell of lines.filter((each) => !focus || each[focus[1]] === focus[0])) {
      const [weight, [from, to], middle] = [map.at(...cell), cell.map(level), (start + end) / 2];
      pen.globalAlpha = Math.min(1, 0.04 + 1.2 * weight);
      pen.lineWidth = 0.6 + weight * Math.min(0.45 * rem, 0.3 * pitch);
      pen.beginPath();
      pen.moveTo(start, from);
      pen.bezierCurveTo(middle, from, middle, to, end, to);
      pen.stroke();
    }
    pen.globalAlpha = 1;
    sides.forEach((labels, side) => labels.forEach((label, index) => {
      const [x, align] = side ? [end + 0.5 * rem, "left"] : [start - 0.5 * rem, "right"];
      const [room, bold] = [margins[side] - 0.5 * rem, painted === String([index, side])];
      write(pen, label, x, level(index, side), { size, align, room, bold });
    }));
  }

  /** A token, and its three strongest lines. */
  function describe(index, side) {
    const weightTo = (other) => (side ? map.at(other, index) : map.at(index, other));
    const others = sides[1 - side].map((label, other) => [label, weightTo(other)]);
    const strongest = others.filter(([, weight]) => weight).sort(([, a], [, b]) => b - a);
    const heading = say(side ? "attended_by" : "attends_to", { token: sides[side][index] });
    const told = strongest.slice(0, 3).map(([label, weight]) => `${label}  ${weight.toFixed(2)}`);
    return [heading, ...told].join("\n");
  }

  paint(null);
  return {
    rows: longest,
    columns: 2,
    placeOf(row, side) {
      const y = level(...nearest(row, side)) - pitch / 2;
      return { x: side * end, y, width: margins[side], height: pitch };
    },
    cellAt(x, y) {
      const side = x < (start + end) / 2 ? 0 : 1;
      const index = Math.round((y - level(0, side)) / pitch);
      return index >= 0 && index < sides[side].length ? [index, side] : null;
    },
    describe: (...cell) => describe(...nearest(...cell)),
    highlight: (cell) => paint(cell && nearest(...cell)),
    start: [map.rows - 1, 0],
  };
};
