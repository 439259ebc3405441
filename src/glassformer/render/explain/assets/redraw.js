// Everything is drawn anew after each change. This keeps what the reader has in hand meanwhile.

let lastInput = null; // a touch moves a slider without giving it the focus
addEventListener("input", (event) => (lastInput = event.target), true);

const FIELDS = ":is(input, textarea, select)[id]";
const heldField = () =>
  (document.activeElement.matches(FIELDS) ? document.activeElement : lastInput);

const pending = [];

/** For what needs the new nodes to be in the page. */
const afterDrawing = (task) => pending.push(task);

function copyAttributes(from, to) {
  for (const { name } of [...to.attributes]) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
}

/** A node's ancestors below `root`, from the top down to the node itself. */
const pathTo = (node, root) => (node === root ? [] : [...pathTo(node.parentNode, root), node]);

/** A field that left the page, even for a moment, would lose its drag or its half-typed word. */
function replaceContent(root, content) {
  const [fresh, held] = [box("", content), heldField()];
  const twin = held?.id && root.contains(held) && fresh.querySelector(`#${CSS.escape(held.id)}`);
  const [kept, made] = twin ? [pathTo(held, root), pathTo(twin, fresh)] : [[], []];
  const tags = (path) => path.map((node) => node.tagName).join();
  if (!twin || tags(kept) !== tags(made)) return root.replaceChildren(...fresh.childNodes);

  const { value } = twin;
  kept.forEach((node, depth) => {
    const siblings = [...made[depth].parentNode.childNodes];
    const place = siblings.indexOf(made[depth]);
    for (const old of [...node.parentNode.childNodes]) if (old !== node) old.remove();
    node.before(...siblings.slice(0, place));
    node.after(...siblings.slice(place + 1));
    if (node === held && held.tagName === "SELECT") held.replaceChildren(...twin.childNodes);
    copyAttributes(made[depth], node);
    Object.assign(node, made[depth].handlers, { handlers: made[depth].handlers });
  });
  if (held.matches("[type=range], select")) held.value = value;
}

/** For content whose buttons do the same whenever they look the same. */
function replaceIfChanged(root, content) {
  const fresh = fill(root.cloneNode(), {}, content);
  if (!fresh.isEqualNode(root)) root.replaceChildren(...fresh.childNodes);
}
