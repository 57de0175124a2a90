const STATUS_REFRESH_MS = 5000;
const $ = (selector) => document.querySelector(selector);

async function fetchPage(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} answered ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function loadFacets(panel) {
  try {
    const facets = (await fetchPage(panel.dataset.source)).querySelector("[data-count]");
    $("#count").textContent = facets.dataset.count;
    panel.replaceChildren(facets);
  } catch {
    panel.textContent = "The tags could not be counted.";
  }
  panel.removeAttribute("aria-busy");
}

// If a fetch fails, the link stays and works as a plain one.
function loadPagesOnScroll(link) {
  const observer = new IntersectionObserver(async (entries) => {
    if (!entries.at(-1).isIntersecting) return;
    observer.unobserve(link);
    const next = await fetchPage(link.href);
    $(".grid").append(...next.querySelectorAll(".grid li"));
    const more = next.querySelector("#more");
    if (!more) return link.remove();
    link.href = more.getAttribute("href");
    observer.observe(link);
  }, { rootMargin: "800px" });
  observer.observe(link);
}

async function showImageError(image) {
  const problem = await fetch(image.src).then((response) => response.json()).catch(() => ({}));
  $("#viewer-note").textContent = problem.detail ?? "The image could not be loaded.";
}

function toggleActivationMap(button) {
  const overlay = $("#activation");
  const show = button.ariaPressed !== "true";
  for (const other of document.querySelectorAll("[data-map]")) other.ariaPressed = String(show && other === button);
  overlay.hidden = true;
  $("#viewer-note").textContent = show ? "Finding where the scene was seen…" : "";
  overlay.onload = () => {
    if (button.ariaPressed !== "true") return;
    overlay.hidden = false;
    overlay.scrollIntoView({ block: "nearest" });
    $("#viewer-note").textContent = "The brighter a part, the more it looks like that scene.";
  };
  overlay.onerror = () => showImageError(overlay);
  if (show) overlay.src = button.dataset.map;
}

async function refreshStatus() {
  const next = await fetchPage("/status").catch(() => null);
  if (next && !$("main").contains(document.activeElement)) $("main").replaceWith(next.querySelector("main"));
  if ($("[data-live]")) setTimeout(refreshStatus, STATUS_REFRESH_MS);
}

function moveGridFocus(event) {
  const grid = event.target.closest(".grid") ?? $(".browse .grid");
  if (!grid) return;
  const links = [...grid.querySelectorAll("a")];
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  const from = links.indexOf(event.target);
  // Outside the grid, up and down still scroll.
  if (!step || (from < 0 && event.key !== "ArrowRight")) return;
  event.preventDefault();
  links[from + step]?.focus();
}

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("input:not([type=checkbox])")) {
    if (event.key === "Escape") event.target.blur();
  } else if (event.key === "/") {
    event.preventDefault();
    $("#q").focus();
    $("#q").select();
  } else if (event.key === "Escape" && $(".photo")) {
    if (document.referrer) history.back();
    else location.assign("/");
  } else {
    moveGridFocus(event);
  }
});

if ($("#sidebar")) {
  const wideViewport = matchMedia("(min-width: 761px)");
  wideViewport.onchange = () => ($("#sidebar").open = wideViewport.matches);
  wideViewport.onchange();
  loadFacets($("#facets"));
}
if ($("#more")) loadPagesOnScroll($("#more"));
if ($("[data-live]")) setTimeout(refreshStatus, STATUS_REFRESH_MS);
$("#picture")?.decode().catch(() => showImageError($("#picture")));
for (const button of document.querySelectorAll("[data-map]")) button.onclick = () => toggleActivationMap(button);
