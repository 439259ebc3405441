// A figure as a picture that can stand alone on a slide.

/** Lines of at most `width` pixels. They break at plain spaces, or within Chinese. */
function wrapped(text, size, width) {
  const lines = [""];
  for (const word of text.split(/(?<=[ \p{Script=Han}])(?![，。：；）])/u)) {
    if (lines.at(-1) && 1.06 * widest([lines.at(-1) + word], size) > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines;
}

// A picture is a column of bands, each { height, paint(pen) }.

function textBands(text, width, style) {
  const size = (style.bold ? 1 : 0.85) * look.rem;
  const height = 1.55 * size;
  return (text ? wrapped(text, size, width) : []).map((line) => ({
    height,
    paint: (pen) => write(pen, line, 0, height / 2, { ...style, size, align: "left" }),
  }));
}

function legendBand({ low, high, colours }) {
  const { rem } = look;
  const style = { size: 0.75 * rem, colour: look.muted, align: "left" };
  const [start, length] = [widest([low], style.size) + 5, 5 * rem];
  const paint = (pen) => {
    const ramp = pen.createLinearGradient(start, 0, start + length, 0);
    colours.forEach((colour, index) => ramp.addColorStop(index / (colours.length - 1), colour));
    pen.fillStyle = ramp;
    pen.fillRect(start, 0.5 * rem, length, 0.4 * rem);
    write(pen, low, 0, 0.7 * rem, style);
    write(pen, high, start + length + 5, 0.7 * rem, style);
  };
  return { height: 1.4 * rem, paint };
}

function pictureName(title, detail) {
  const words = `${title} ${detail}`.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  return `${state.own.step ?? state.view}-${[...words.join("-")].slice(0, 60).join("")}.png`;
}

/** A canvas with enough pixels for a slide. */
const fineCanvas = () =>
  Object.assign(element("canvas"), { density: Math.max(2, devicePixelRatio) });

function savePicture(title, detail, paint, remarks) {
  const canvas = fineCanvas();
  const chart = paint(canvas);
  const [margin, quiet] = [look.rem, { colour: look.muted }];
  const size = [canvas.style.width, canvas.style.height].map(parseFloat);
  const width = Math.max(size[0], 36 * look.rem);
  const image = (pen) => pen.drawImage(canvas, 0, 0.4 * margin, ...size);
  const remarkBands = (node) => textBands(node.textContent, width,
    node.matches(".muted") ? quiet : { bold: node.matches(".answer") });
  const bands = [
    textBands([data.model, ...whereabouts()].join(" · "), width, quiet),
    textBands([title, detail].filter(Boolean).join(" · "), width, { bold: true }),
    textBands(chart?.notes?.join("     "), width, quiet),
    { height: size[1] + 0.8 * margin, paint: image },
    chart?.legend ? legendBand(chart.legend) : [],
    [...remarks.querySelectorAll(":scope > :is(p, span):not(.hint)")].flatMap(remarkBands),
  ].flat();

  const picture = fineCanvas();
  const whole = [width + 2 * margin, total(bands.map((band) => band.height)) + 2 * margin];
  const pen = penFor(picture, ...whole);
  pen.fillStyle = look.card;
  pen.fillRect(0, 0, ...whole);
  pen.translate(margin, margin);
  for (const band of bands) {
    band.paint(pen);
    pen.translate(0, band.height);
  }
  element("a", { href: picture.toDataURL(), download: pictureName(title, detail) }).click();
}
