// The dashboard's entry point: the top bar, and the page that each URL shows.

import { session, setToken } from "./core/api.js";
import { h, mountView, redrawPage } from "./core/dom.js";
import { renderWithFeeds } from "./core/feed.js";
import { buildHref, parseRoute } from "./core/route.js";
import { renderEmptyState, renderNotice } from "./core/widgets.js";
import { renderListPage } from "./views/list.js";
import { renderLoginPage } from "./views/login.js";
import { renderOverlayPage } from "./views/overlay.js";
import { renderRunPage } from "./views/run.js";

const THEME_STORAGE_KEY = "ghostgraft-theme";
const THEME_LABELS = { "light dark": "Auto theme", light: "Light theme", dark: "Dark theme" }; // by CSS color-scheme

function renderPage([section, runName, ...subpath]) {
  if (!session.token) return { title: "Sign in", content: renderLoginPage() };
  if (!section) return { title: "Runs", content: renderListPage() };
  if (section === "overlay") return { title: "Overlay", content: renderOverlayPage() };
  if (section === "runs" && runName) return { title: runName, content: renderRunPage(runName, ...subpath) };
  const listLink = h("a", { href: buildHref([]) }, "See all runs");
  return { title: "Not found", content: renderEmptyState("There is no such page.", listLink) };
}

/** An error boundary: an exception in one view leaves the rest of the dashboard working. */
function renderPageOrError(path) {
  try {
    return renderPage(path);
  } catch (error) {
    reportError(error);
    return { title: "Error", content: renderNotice("error", `This view could not be rendered: ${error.message}`) };
  }
}

function renderTopBar(theme) {
  function changeTheme(event) {
    localStorage.setItem(THEME_STORAGE_KEY, event.target.value);
    redrawPage();
  }
  const icon = h("img", { src: document.querySelector("link[rel=icon]").href, alt: "" });
  const themeOptions = Object.entries(THEME_LABELS).map(([value, label]) =>
    h("option", { value, ".selected": value === theme }, label),
  );
  return h(
    "header.top-bar",
    h(
      "div",
      h("a.brand", { href: buildHref([]) }, icon, "ghostgraft"),
      h("select", { "aria-label": "Theme", onchange: changeTheme }, themeOptions),
      session.token && h("button.borderless", { type: "button", onclick: () => setToken(null) }, "Sign out"),
    ),
  );
}

function renderConnectionWarning({ lastResponseTime, error }) {
  const dataAge = lastResponseTime ? `This data is from ${lastResponseTime.toLocaleTimeString()}. ` : "";
  const problem = error ? "The server cannot be reached. " : "The server is not responding. ";
  return h("div.toast", renderNotice("warning", h("strong", problem), dataAge, "Retrying…"));
}

function renderApp() {
  const { path } = parseRoute();
  const theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "light dark";
  const { result: page, disconnectedFeed } = renderWithFeeds(() => renderPageOrError(path));
  document.documentElement.style.colorScheme = theme;
  document.title = `${page.title} · ghostgraft`;
  return [
    renderTopBar(theme),
    h("main", { key: buildHref(path.slice(0, 2)), tabindex: -1 }, page.content),
    disconnectedFeed && renderConnectionWarning(disconnectedFeed),
  ];
}

addEventListener("hashchange", () => {
  redrawPage();
  scrollTo(0, 0);
  if (document.activeElement !== document.body) return;
  // The redraw removed the focused link, so keyboard navigation restarts at the top of the new page.
  document.querySelector("main").focus({ preventScroll: true });
});

mountView(renderApp);
