// Keeps the page current: it is fetched again and patched in place, so that focus and scrolling stay where they are.
const INTERVAL_MS = 3000;
const TIMEOUT_MS = 15000;
const HINTS = {
  Live: "Click to pause updates",
  Held: "What you are selecting, editing or pointing at is not updated. Click to update it",
  Paused: "Click to resume updates",
  Offline: "The proxy or its store does not answer",
};

const toggle = document.getElementById("live");
let paused = false;
let held = false; // whether the last update left something out
let hasMouse = false; // after a tap, :hover stays on though nothing points there

function show(state) {
  toggle.textContent = toggle.dataset.state = state;
  toggle.title = HINTS[state];
}

const hasFocus = (node) => node.contains(document.activeElement);
const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isInUse = (element) => element.matches("form:focus-within") || (hasMouse && element.matches(".listing tbody:hover"));

// A child is known by its id, or else by its place among its like.
function childrenOf(parent) {
  const counts = {};
  const place = ({ nodeName }) => `${nodeName} ${(counts[nodeName] = (counts[nodeName] ?? 0) + 1)}`;
  return new Map([...parent.childNodes].map((child) => [child.id || place(child), child]));
}

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node instanceof Element ? isInUse(node) : isSelected(node)) {
    held = true;
  } else if (node instanceof Element) {
    patchAttributes(node, fresh);
    patchChildren(node, fresh);
  } else {
    node.data = fresh.data;
  }
}

function patchAttributes(element, fresh) {
  for (const name of element.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) element.setAttribute(name, value);
}

// A child with the focus or the selection is never removed or moved, as either would lose it. The others move around it.
function patchChildren(parent, fresh) {
  const had = childrenOf(parent);
  const wanted = childrenOf(fresh);
  const stays = (child) => hasFocus(child) || isSelected(child);
  const gone = [...had].filter(([key]) => !wanted.has(key)).map(([, child]) => child);
  if (gone.some(stays)) {
    held = true;
    return;
  }
  for (const child of gone) child.remove();
  let next = parent.firstChild;
  for (const [key, freshChild] of wanted) {
    const child = had.get(key) ?? freshChild;
    if (had.has(key)) patch(child, freshChild);
    if (child === next || (had.has(key) && stays(child))) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// Returns whether the proxy and its store answered. What has expired stays on the screen.
async function refresh() {
  // Not location.href, which fetch rejects when it holds a password.
  const url = location.origin + location.pathname + location.search;
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  held = false;
  if (reply.ok && !paused) {
    const [main, freshMain] = [document, fresh].map((page) => page.getElementById("main"));
    document.title = fresh.title;
    patch(document.getElementById("crumbs"), fresh.getElementById("crumbs"));
    // Another view, as when the first turn arrives, has nothing in common with this one.
    if (main.dataset.view === freshMain.dataset.view) patch(main, freshMain);
    else main.replaceWith(freshMain);
  }
  return reply.ok || reply.status === 400 || reply.status === 404;
}

async function update() {
  const answered = await refresh().catch(() => false);
  if (!paused) show(!answered ? "Offline" : held ? "Held" : "Live");
}

async function keepCurrent() {
  if (!paused && !document.hidden) await update();
  setTimeout(keepCurrent, INTERVAL_MS);
}

toggle.addEventListener("click", () => {
  if (toggle.dataset.state === "Held") {
    getSelection().empty();
    toggle.focus();
    update();
  } else {
    paused = !paused;
    show(paused ? "Paused" : "Live");
  }
});
for (const event of ["pointermove", "pointerdown"]) {
  addEventListener(event, ({ pointerType }) => (hasMouse = pointerType === "mouse"));
}
show(toggle.textContent);
toggle.hidden = false;
setTimeout(keepCurrent, INTERVAL_MS);
