// Keeps the page current by fetching it again. It holds still while the reader is typing, selecting or tabbing in it.
const INTERVAL_MS = 3000;
const toggle = document.getElementById("live");
const isLive = () => toggle.getAttribute("aria-pressed") === "true";

function inUse(main) {
  const focused = document.activeElement;
  const formChanged = [...main.querySelectorAll("input, option")].some(
    (field) => field.value && (field.checked ?? field.selected) !== (field.defaultChecked ?? field.defaultSelected),
  );
  const scrolled = [...main.querySelectorAll(".scroll")].some((table) => table.scrollLeft > 0);
  return formChanged || scrolled || !getSelection().isCollapsed || (focused !== main && main.contains(focused));
}

async function refresh() {
  const main = document.getElementById("main");
  if (!isLive() || document.hidden || inUse(main)) return;
  try {
    const reply = await fetch(location.origin + location.pathname + location.search);
    if (!reply.ok) throw new Error(reply.statusText);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("main");
    if (!inUse(main) && !fresh.isEqualNode(main)) main.replaceWith(fresh);
    toggle.textContent = isLive() ? "Live" : "Paused";
  } catch {
    toggle.textContent = "Offline";
  }
}

toggle.hidden = false;
toggle.addEventListener("click", () => {
  toggle.setAttribute("aria-pressed", String(!isLive()));
  toggle.textContent = isLive() ? "Live" : "Paused";
});

(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    await refresh();
  }
})();
