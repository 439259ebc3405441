// A translator's beam search: a column for each step, with its best branches on top.

const SIGNS = { kept: "", finished: " ✓", dropped: " ✗" };
const leadsTo = (branch, tokens) => branch.tokens.every((token, place) => tokens[place] === token);
const figuresOf = (branch) => withMinus(branch.log_probability.toFixed(2)) + SIGNS[branch.fate];
const pathTo = ({ parent, branch }) => (parent ? `${pathTo(parent)} ${branch.name}` : branch.name);

/** Where each branch's box stands, and the box of its parent. */
function layOut(steps, size) {
  const [gap, pitch] = [1.8 * look.rem, 3.1 * look.rem];
  const root = { tokens: [], name: data.tokens.T[0], fate: "kept", log_probability: 0 };
  const boxes = new Map();
  let x = 1;
  for (const [column, step] of [[root], ...steps].entries()) {
    const longest = widest(step.map(({ name }) => name), size);
    const width = clamp(1.1 * longest, 3.2 * look.rem, 9 * look.rem) + 0.8 * look.rem;
    step.forEach((branch, rank) => {
      const parent = branch === root ? null : boxes.get(String(branch.tokens.slice(0, -1)));
      const y = (rank + 0.5) * pitch;
      boxes.set(String(branch.tokens), { branch, parent, cell: [rank, column], x, y, width });
    });
    x += width + gap;
  }
  const rows = Math.max(...steps.map((step) => step.length));
  return { boxes: [...boxes.values()], rows, width: x - gap + 1, height: pitch * rows };
}

const tree = (steps, chosen) => (canvas) => {
  const { rem } = look;
  const { boxes, rows, width, height } = layOut(steps, 0.9 * rem);
  const pen = penFor(canvas, width, height);
  for (const { branch, parent, x, y, width: room } of boxes) {
    const isChosen = leadsTo(branch, chosen);
    pen.globalAlpha = branch.fate === "dropped" ? 0.5 : 1;
    pen.strokeStyle = isChosen ? look.accent : look.muted;
    pen.lineWidth = isChosen ? 2.5 : 1;
    pen.setLineDash(branch.fate === "dropped" ? [3, 3] : []);
    pen.beginPath();
    if (parent) {
      const from = parent.x + parent.width;
      pen.moveTo(from, parent.y);
      pen.bezierCurveTo((from + x) / 2, parent.y, (from + x) / 2, y, x, y);
      pen.stroke();
      pen.beginPath();
    }
    pen.roundRect(x, y - 1.25 * rem, room, 2.5 * rem, 0.4 * rem);
    pen.fillStyle = isChosen ? look.accent : look.card;
    pen.fill();
    pen.stroke();
    const colour = isChosen ? look.of("on-accent") : look.ink;
    write(pen, branch.name, x + room / 2, y - 0.45 * rem,
      { size: 0.9 * rem, colour, room: room - 0.4 * rem, bold: true });
    write(pen, figuresOf(branch), x + room / 2, y + 0.6 * rem, { size: 0.75 * rem, colour });
  }
  // A column may be shorter than the others. Its last box then stands for the rows below.
  const boxAt = (row, column) => boxes.findLast(({ cell }) => cell[1] === column && cell[0] <= row);
  const outline = ({ x, y, width }) => ({ x, y: y - 1.25 * rem, width, height: 2.5 * rem });
  const holds = (own, x, y) =>
    x >= own.x && x <= own.x + own.width && Math.abs(y - own.y) <= 1.25 * rem;
  return {
    rows,
    columns: steps.length + 1,
    placeOf: (...cell) => outline(boxAt(...cell)),
    cellAt: (x, y) => boxes.find((own) => holds(own, x, y))?.cell ?? null,
    describe: (...cell) => `${pathTo(boxAt(...cell))}  ${figuresOf(boxAt(...cell).branch)}`,
  };
};

function beamView(own) {
  const { steps, translations } = data.beam;
  const options = translations.map(({ text, score }, rank) =>
    [rank, [element("b", {}, withMinus(score.toFixed(3))), element("bdi", {}, text)]]);
  return box("stack",
    heading("beam"),
    prose("beam"),
    figure(say("beam_tree"), say("beam_legend"), tree(steps, translations[own.translation].tokens)),
    box("card translations",
      element("b", {}, say("beam_finished")),
      choices("translation", options, own.translation, (translation) => change({ translation }))));
}

addView({
  name: "beam",
  chapter: "choosing",
  fields: { translation: () => oneOf(range(data.beam.translations.length)) },
  draw: beamView,
});
