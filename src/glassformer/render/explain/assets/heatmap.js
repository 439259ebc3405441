// A matrix as coloured cells, with its numbers where they fit and under the pointer always.
//
// A map is { rows, columns, at(row, column) }, and may have:
//   rowLabels, columnLabels   tokens, in place of indices
//   axes                      what the [rows, columns] are
//   scale                     "share" for 0 to 1, "size" for 0 to the largest, "contest" for each
//                             row's least to its most; unset, signed
//   leastLimit                the scale reaches at least this far
//   text, tip                 (row, column) -> what a cell, or its tooltip, says
//   sums                      true for a column of the rows' sums; "shown" if columns are left out
//   winner                    row -> { column, text }: a dot in that cell, and the text beside it
//   outlined, crossed         (row, column) -> whether to ring the cell, or strike it out
//   mark                      { rows: [from, to], columns: [from, to] } to frame; unset is all
//   start                     the cell that must be in view; unset, the mark or the last token
//   pick                      (row, column), on a click or Enter
//   cell, height              in rem: the [least, most] width of a cell, and the map's height
//   byRow                     colour each row on a scale of its own
//   bare                      no legend

const heatmap = (map) => (canvas, width) => {
  const [grid, scales] = [layOut(map, width), rowScales(map)];
  const pen = penFor(canvas, grid.width, grid.height);
  paintColours(pen, map, grid, scales);
  const hasRoom = grid.cellWidth >= 1.8 * look.rem && grid.cellHeight >= 0.85 * look.rem;
  if (map.text || hasRoom) paintNumbers(pen, map, grid, scales);
  if (map.winner) paintWinners(pen, map, grid, hasRoom);
  if (map.outlined || map.crossed) paintFlags(pen, map, grid);
  paintRowLabels(pen, map, grid);
  paintColumnLabels(pen, map, grid);
  if (map.mark) paintMark(pen, map, grid);
  return { ...chartOf(map, grid), legend: !map.bare && legendFor(map, scales) };
};

const cellMark = ([row, column]) => ({ rows: [row, row + 1], columns: [column, column + 1] });
const cellsOf = ({ rows, columns }) =>
  range(rows).flatMap((row) => range(columns).map((column) => [row, column]));

/** The hint about orange frames, if the map has any. */
const frameHint = (map) =>
  (cellsOf(map).some((cell) => map.outlined(...cell)) ? say("outlined") : "");

function startOf(map) {
  const along = (span, labels, length) =>
    Math.min(span?.[0] ?? (isText(labels) ? length : 0), length - 1);
  return map.start ?? [
    along(map.mark?.rows, map.rowLabels, map.rows),
    along(map.mark?.columns, map.columnLabels, map.columns),
  ];
}

function chartOf(map, grid) {
  const { margins, rowLabels } = grid;
  const describe = (row, column) => {
    const margin = margins[column - map.columns];
    const place = `[${rowLabels[row]}, ${margin?.title ?? map.columnLabels?.[column] ?? column}]`;
    const value = margin?.texts[row] ?? map.tip?.(row, column) ?? precise(map.at(row, column));
    return `${place}${value.includes("\n") ? "\n" : "  "}${value}`;
  };
  const axes = (map.axes || []).map((name, index) => name && `${"↓→"[index]} ${name}`);
  return {
    rows: map.rows,
    columns: map.columns + margins.length,
    placeOf: (row, column) => placeOf(map, grid, row, column),
    cellAt: (x, y) => cellAt(map, grid, x, y),
    describe,
    pick: map.pick && ((row, column) => column < map.columns && map.pick(row, column)),
    start: startOf(map),
    edges: grid,
    notes: [...axes.filter(Boolean), ...margins.map(({ title, note }) => `${title} ${note}`)],
  };
}

function paintColours(pen, map, { left, top, cellWidth, cellHeight }, scales) {
  const [width, height] = [map.columns * cellWidth, map.rows * cellHeight];
  if (!width || !height) return;
  pen.imageSmoothingEnabled = false;
  pen.drawImage(pixelsOf(map, scales), left, top, width, height);
  if (Math.min(cellWidth, cellHeight) <= 9) return;
  pen.fillStyle = look.card; // the gaps between cells
  for (const row of range(map.rows)) pen.fillRect(left, top + row * cellHeight - 0.5, width, 1);
  for (const column of range(map.columns)) {
    pen.fillRect(left + column * cellWidth - 0.5, top, 1, height);
  }
}

function paintNumbers(pen, map, grid, scales) {
  const [{ rem }, { cellWidth, cellHeight }] = [look, grid];
  const size = map.text
    ? clamp(cellHeight / 3.4, 0.85 * rem, 1.1 * rem)
    : Math.min(clamp(cellHeight / 3, 0.85 * rem, rem), cellWidth / 3.2);
  const seconds = []; // they are smaller, and changing the font for each cell would be slow
  for (const [row, column] of cellsOf(map)) {
    const [value, { limit, amountOf }] = [map.at(row, column), scales[row]];
    const isBlank = !Number.isFinite(value) || !value;
    const colour = isBlank ? look.muted : amountOf(value) > 0.62 ? look.card : look.ink;
    const [first, second] = [map.text?.(row, column) ?? brief(value, limit)].flat();
    const [x, y] = [grid.left + (column + 0.5) * cellWidth, grid.top + (row + 0.5) * cellHeight];
    const both = second && cellHeight > 2.2 * size;
    const room = map.text && cellWidth - 6;
    write(pen, first, x, y - (both ? 0.5 * size : 0), { size, colour, room });
    if (both) seconds.push([second, x, y + 0.7 * size, { size: 0.8 * size, colour }]);
  }
  for (const second of seconds) write(pen, ...second);
}

function paintWinners(pen, map, grid, hasNumbers) {
  pen.fillStyle = look.card;
  for (const row of range(map.rows)) {
    const { column } = map.winner(row);
    if (column < 0) continue;
    const { x, y, width, height } = placeOf(map, grid, row, column);
    const centre = hasNumbers ? [x + 5, y + 5] : [x + width / 2, y + height / 2];
    pen.beginPath();
    pen.arc(...centre, hasNumbers ? 2.5 : 0.28 * Math.min(width, height), 0, 2 * Math.PI);
    pen.fill();
  }
}

function paintFlags(pen, map, grid) {
  for (const cell of cellsOf(map)) {
    const { x, y, width, height } = placeOf(map, grid, ...cell);
    const ring = (colour) => frame(pen, x + 1.5, y + 1.5, width - 3, height - 3, look.of(colour));
    if (map.outlined?.(...cell)) ring("attention");
    if (!map.crossed?.(...cell)) continue;
    ring("bad");
    pen.stroke(new Path2D(`M${x + 2} ${y + height - 2}L${x + width - 2} ${y + 2}`));
  }
}

/** Every token is written, but of indices only as many as have room. */
function labelsAlong(length, tokens, pitch, size, needed) {
  const stride = tokens ? 1 : 2 ** Math.max(0, Math.ceil(Math.log2(needed / pitch)));
  const style = tokens
    ? { size: Math.min(size, 0.95 * pitch) }
    : { size: 0.85 * size, colour: look.muted };
  return [range(length).filter((index) => index % stride === 0), style];
}

function paintRowLabels(pen, map, { left, top, cellHeight, size, rowLabels, margins }) {
  const [rows, style] = labelsAlong(map.rows, map.rowLabels, cellHeight, size, 1.2 * size);
  const gap = 0.4 * look.rem;
  for (const row of rows) {
    const y = top + (row + 0.5) * cellHeight;
    write(pen, rowLabels[row], left - gap, y, { ...style, align: "right", room: left - gap });
    for (const { texts, x, width } of margins) {
      write(pen, texts[row], x + gap, y, { ...style, align: "left", room: width - gap });
    }
  }
  for (const { title, x } of margins) {
    write(pen, title, x + gap, top - 0.75 * size, { size, align: "left", colour: look.muted });
  }
}

function paintColumnLabels(pen, map, { left, top, cellWidth, size, slanted, labelWidth }) {
  const [columns, style] = labelsAlong(map.columns, map.columnLabels, cellWidth, size, 2 * size);
  const room = slanted ? labelWidth : map.columnLabels && cellWidth - 2;
  const level = pen.getTransform();
  for (const column of columns) {
    pen.translate(left + (column + 0.5) * cellWidth, top - (slanted ? 0.4 : 0.75) * size);
    if (slanted) pen.rotate(-Math.PI / 3);
    const label = map.columnLabels?.[column] ?? column;
    write(pen, label, 0, 0, { ...style, align: slanted ? "left" : "center", room });
    pen.setTransform(level);
  }
}

function paintMark(pen, map, { left, top, cellWidth, cellHeight }) {
  const within = (span, size) => (span ?? [0, size]).map((edge) => Math.min(edge, size));
  const [first, last] = within(map.mark.rows, map.rows);
  const [start, end] = within(map.mark.columns, map.columns);
  if (first === last || start === end) return;
  const [width, height] = [(end - start) * cellWidth, (last - first) * cellHeight];
  frame(pen, left + start * cellWidth, top + first * cellHeight, width, height, look.ink);
}
