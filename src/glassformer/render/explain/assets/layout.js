// Where a heat map's cells, labels and margins go.

/** The columns of text to the right of the cells, each { title, texts, note }. */
function marginsOf(map) {
  const rows = range(map.rows);
  const sums = map.sums && {
    title: "Σ",
    texts: rows.map((row) => withMinus(total(finiteRow(map, row)).toFixed(2))),
    note: say(map.sums === "shown" ? "sums_shown" : "sums"),
  };
  const winners = map.winner && {
    title: "●",
    texts: rows.map((row) => map.winner(row).text),
    note: say("winners"),
  };
  return [sums, winners].filter(Boolean);
}

function cellHeightFor(map, cellWidth) {
  const { rem } = look;
  const lowest = map.text ? 1.1 * rem : map.rowLabels ? 0.7 * rem : 1.5;
  const tallest = map.text ? 4 : map.columnLabels ? 3.2 : 2;
  const highest = clamp(cellWidth, (map.rowLabels ? 1.3 : 0.5) * rem, tallest * rem);
  return clamp(((map.height ?? 18) * rem) / map.rows, lowest, highest);
}

function layOut(map, room) {
  const { rem } = look;
  const size = (map.rows <= 8 && room > 30 * rem ? 0.9 : 0.8) * rem;
  const rowLabels = map.rowLabels?.slice(0, map.rows) ?? range(map.rows);
  const widestRow = widest(map.rowLabels ? rowLabels : [map.rows], size);
  const left = Math.ceil(Math.min(widestRow, Math.max(7.5 * rem, room / 4)) + 0.6 * rem);
  const margins = marginsOf(map).map((margin) =>
    ({ ...margin, width: Math.ceil(Math.min(widest(margin.texts, size), room / 4) + 0.7 * rem) }));
  const right = total(margins.map((margin) => margin.width));

  const [least, most] = map.cell ?? [map.columnLabels ? 0.7 : 0.15, 3.8];
  const columnLabels = map.columnLabels?.slice(0, map.columns) ?? [];
  const labelWidth = Math.min(5.5 * rem, widest(columnLabels, size));
  const fitted = (spare) => clamp(
    (room - left - right - spare) / map.columns, least * rem, Math.max(most * rem, labelWidth + 8));
  const slanted = !map.text && labelWidth > 0 && labelWidth > fitted(2) - 4;
  const overhang = slanted ? 0.5 * labelWidth : 2;
  const cellWidth = fitted(overhang);
  const cellHeight = cellHeightFor(map, cellWidth);

  const top = Math.ceil(slanted ? 0.87 * labelWidth + rem : 1.3 * rem);
  const width = Math.floor(left + map.columns * cellWidth + overhang + right + 0.01);
  const height = Math.ceil(top + map.rows * cellHeight) + 3;
  margins.forEach((margin, index) => {
    margin.x = width - total(margins.slice(index).map((later) => later.width));
  });
  const labels = { size, rowLabels, slanted, labelWidth };
  return { ...labels, left, top, right, margins, cellWidth, cellHeight, width, height };
}

/** The margins count as further columns. */
function placeOf(map, grid, row, column) {
  const cell = { x: grid.left + column * grid.cellWidth, width: grid.cellWidth };
  const { x, width } = grid.margins[column - map.columns] ?? cell;
  return { x, y: grid.top + row * grid.cellHeight, width, height: grid.cellHeight };
}

function cellAt(map, grid, x, y) {
  const row = Math.floor((y - grid.top) / grid.cellHeight);
  const column = Math.floor((x - grid.left) / grid.cellWidth);
  const margin = grid.margins.findLastIndex((each) => x >= each.x);
  if (row < 0 || row >= map.rows || column < 0) return null;
  return margin >= 0 ? [row, map.columns + margin] : column < map.columns ? [row, column] : null;
}
