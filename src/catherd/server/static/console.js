// The pages work without this. It keeps them live, and remembers the theme.
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function localTimes() {
  for (const time of document.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  }
}

// Swap in the page as it is now, keeping what is open and what has the focus.
async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected) return location.reload();
  if (!response.ok) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const focused = document.activeElement.id;
  for (const open of document.querySelectorAll("details[open]")) page.getElementById(open.id)?.setAttribute("open", "");
  for (const id of ["main", "inbox"]) document.getElementById(id).replaceWith(page.getElementById(id));
  document.title = page.title;
  document.getElementById(focused)?.focus({ preventScroll: true });
  localTimes();
}

async function keepLive() {
  const live = () => document.getElementById("main").dataset;
  const source = live().changes && new EventSource(live().changes);
  let changed = false;
  if (source) source.onmessage = () => (changed = true);
  while (live().changes || live().every) {
    await new Promise((resolve) => setTimeout(resolve, (live().every ?? 0.2) * 1000));
    if ((changed || !source) && !document.hidden && !String(getSelection())) {
      changed = false;
      await refresh().catch(() => (changed = true));
    }
  }
  source?.close();
}

addEventListener("DOMContentLoaded", () => {
  const signIn = document.getElementById("sign-in");
  if (signIn && location.hash) {
    signIn.elements.key.value = location.hash.slice(1);
    history.replaceState(null, "", location.pathname + location.search);
    signIn.submit();
  }
  document.getElementById("theme")?.addEventListener("click", () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
  });
  addEventListener("submit", (event) => {
    if (event.target.dataset.confirm && !confirm(event.target.dataset.confirm)) event.preventDefault();
  });
  localTimes();
  keepLive();
});
