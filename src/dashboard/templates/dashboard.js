// Keeps the page up to date, shows tooltips, and asks for timelines. The server renders and escapes all the content.
"use strict";

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const byId = (id) => document.getElementById(id);
// fetch() refuses a URL with a password in it, as the page's own may be. The browser sends that by itself.
const beside = (path) => new URL(path, location.origin + location.pathname);

// Changes only what differs, so that a selection, the focus and an opened table stay as they are.
function patch(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, at) => {
    const own = old.childNodes[at];
    if (!own) {
      old.append(node);
    } else if (own.nodeName !== node.nodeName) {
      own.replaceWith(node);
    } else if (own.nodeType !== Node.ELEMENT_NODE) {
      if (own.data !== node.data) own.data = node.data;
    } else if (!own.isEqualNode(node)) {
      patchAttributes(own, node);
      patch(own, node);
    }
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

// The reader's own choices, by the table's title.
const isOpened = new Map();
const titleOf = (table) => table.querySelector("h2").textContent;
addEventListener("click", ({ target }) => {
  const table = target.closest("summary")?.parentNode;
  if (table) isOpened.set(titleOf(table), !table.open);
});

function patchAttributes(old, fresh) {
  if (fresh.nodeName === "DETAILS") fresh.open = isOpened.get(titleOf(fresh)) ?? fresh.open;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

// The tab's title tells how the job is doing.
function showState() {
  const state = byId("state").textContent;
  const step = document.querySelector("#step-times dd")?.textContent;
  const mark = document.querySelector("#findings .cost") ? "\u26a0 " : "";
  document.title = `${state === "running" && step ? mark + step : state} \u00b7 kvscope`;
  const isThere = state !== "waiting" && (state !== "ended" || "recorded" in button.dataset);
  button.disabled = isCapturing || !isThere;
}

async function refresh() {
  try {
    const response = await fetch(beside("content"), { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = document.createElement("template");
    fresh.innerHTML = await response.text();
    patch(document.querySelector("main"), fresh.content);
    byId("offline").hidden = true;
    showState();
    showTip();
  } catch {
    byId("offline").hidden = false;
  }
  setTimeout(refresh, REFRESH_MS);
}

let pointer = null;

function showTip() {
  const tip = byId("tip");
  const text = pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("[data-tip]")?.dataset.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = pointer.y - tip.offsetHeight - 12;
  tip.style.left = `${Math.max(8, Math.min(pointer.x + 12, rightmost))}px`;
  tip.style.top = `${above < 0 ? pointer.y + 20 : above}px`;
}

function movePointer(place) {
  pointer = place;
  showTip();
}
addEventListener("pointermove", movePointer);
addEventListener("scroll", showTip);
document.documentElement.addEventListener("pointerleave", () => movePointer(null));

const button = byId("capture");
let isCapturing = false;

async function download(seconds) {
  const response = await fetch(beside(`timeline.json?seconds=${seconds}`), { method: "POST" });
  if (!response.ok) throw new Error((await response.text()).trim());
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = "timeline.json";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  const warning = response.headers.get("Kvscope-Warning");
  return `Downloaded timeline.json. Open it at ui.perfetto.dev.${warning ? ` Note: ${warning}.` : ""}`;
}

button.addEventListener("click", async () => {
  const seconds = Number(byId("seconds").value);
  const label = button.textContent;
  const outcome = byId("outcome");
  const began = performance.now();
  const progress = setInterval(() => {
    const done = "recorded" in button.dataset ? 1 : (performance.now() - began) / 1000 / seconds;
    button.style.setProperty("--done", `${100 * Math.min(done, 1)}%`);
    button.textContent = done < 1 ? "Capturing\u2026" : "Merging\u2026";
  }, 50);
  isCapturing = true;
  outcome.textContent = "";
  outcome.classList.remove("failed");
  showState();
  try {
    outcome.textContent = await download(seconds);
  } catch (error) {
    outcome.textContent = `No timeline: ${error.message}.`;
    outcome.classList.add("failed");
  }
  clearInterval(progress);
  isCapturing = false;
  button.textContent = label;
  button.style.removeProperty("--done");
  showState();
});

showState();
setTimeout(refresh, REFRESH_MS);
