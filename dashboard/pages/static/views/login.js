// The form that asks for the server's token.

import { session, setToken } from "../core/api.js";
import { h } from "../core/dom.js";
import { renderNotice } from "../core/widgets.js";

function submitToken(event) {
  event.preventDefault();
  setToken(event.target.elements.token.value.trim());
}

/** The page at every URL while there is no token. */
export function renderLoginPage() {
  const input = h("input", {
    name: "token",
    type: "password",
    autocomplete: "current-password",
    autofocus: true,
    required: true,
    pattern: " *[!-~][ -~]*",
    title: "A token is printable ASCII.",
  });
  return h(
    "form.card.login",
    { onsubmit: submitToken },
    h("h1", "Sign in"),
    h(
      "p.note",
      "The token is the server's ",
      h("code", "GHOSTGRAFT_TOKEN"),
      ", or else the content of ",
      h("code", ".token"),
      " in its runs directory. This browser remembers it.",
    ),
    session.wasRejected && renderNotice("error", "The server did not accept that token."),
    h("label.field", "Token", input),
    h("button.primary", { type: "submit" }, "Sign in"),
  );
}
