// Keeps the page current: it is fetched again and patched in place, so that focus and scrolling stay where they are.
const INTERVAL_MS = 3000;
const TIMEOUT_MS = 15000;
// What the reader is choosing from, or is about to click, holds still.
const IN_USE = "form:focus-within, .listing tbody:hover";

const toggle = document.getElementById("live");
let paused = false;

function show(state) {
  toggle.textContent = toggle.dataset.state = state;
}

// A child is known by its id, or else by its place among its like.
function childrenOf(parent) {
  const counts = {};
  const place = ({ nodeName }) => `${nodeName} ${(counts[nodeName] = (counts[nodeName] ?? 0) + 1)}`;
  return new Map([...parent.childNodes].map((child) => [child.id || place(child), child]));
}

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (!(node instanceof Element)) {
    node.data = fresh.data;
  } else if (!node.matches(IN_USE)) {
    patchAttributes(node, fresh);
    patchChildren(node, fresh);
  }
}

function patchAttributes(element, fresh) {
  for (const name of element.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) element.removeAttribute(name); // `open` is the reader's
  }
  for (const { name, value } of fresh.attributes) element.setAttribute(name, value);
}

// The child with the focus is never removed or moved, as either would blur it. The others move around it.
function patchChildren(parent, fresh) {
  const had = childrenOf(parent);
  const wanted = childrenOf(fresh);
  const hasFocus = (child) => child.contains(document.activeElement);
  const gone = [...had].filter(([key]) => !wanted.has(key)).map(([, child]) => child);
  if (gone.some(hasFocus)) return;
  for (const child of gone) child.remove();
  let next = parent.firstChild;
  for (const [key, freshChild] of wanted) {
    const child = had.get(key) ?? freshChild;
    if (had.has(key)) patch(child, freshChild);
    if (child === next || hasFocus(child)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// Returns whether the proxy and its store answered. What has expired stays on the screen.
async function refresh() {
  // Not location.href, which fetch rejects when it holds a password.
  const url = location.origin + location.pathname + location.search;
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (reply.ok && !paused && getSelection().isCollapsed) {
    document.title = fresh.title;
    for (const id of ["crumbs", "main"]) patch(document.getElementById(id), fresh.getElementById(id));
  }
  return reply.ok || reply.status === 400 || reply.status === 404;
}

async function keepCurrent() {
  if (!paused && !document.hidden) {
    const answered = await refresh().catch(() => false);
    if (!paused) show(answered ? "Live" : "Offline");
  }
  setTimeout(keepCurrent, INTERVAL_MS);
}

toggle.addEventListener("click", () => {
  paused = !paused;
  show(paused ? "Paused" : "Live");
});
show(toggle.textContent);
toggle.hidden = false;
setTimeout(keepCurrent, INTERVAL_MS);
