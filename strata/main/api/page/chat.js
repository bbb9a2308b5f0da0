// The conversation. A model's text only ever becomes text nodes, so markup in it is shown and not obeyed.

import { complete } from "./api.js";

const $ = (id) => document.getElementById(id);
let messages = [];
let answering = null;

function addTurn(role) {
  const turn = $("turn-template").content.firstElementChild.cloneNode(true);
  turn.classList.add(role);
  $("turns").append(turn);
  $("greeting").hidden = true;
  return turn;
}

function withInlineCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) =>
    index % 2 ? Object.assign(document.createElement("code"), { textContent: part }) : part,
  );
}

// What stands between fences is set as code.
function showText(turn, text) {
  const blocks = text.split(/^ *```[\w+#-]*$/m).map((part, index) => {
    const block = document.createElement(index % 2 ? "pre" : "p");
    const trimmed = part.replace(/^\n+|\n+$/g, "");
    block.append(...(index % 2 ? [trimmed] : withInlineCode(trimmed)));
    return block;
  });
  turn.querySelector(".text").replaceChildren(...blocks.filter((block) => block.textContent));
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const turns = $("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

function summary(timings, reason) {
  const facts = [`${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)} a second`];
  facts.push(`${timings.prompt_n} read`);
  if (timings.cache_n) facts.push(`${timings.cache_n} reused`);
  if (reason === "length") facts.push("the context is full");
  return facts.join(" · ");
}

function showChunk(turn, reply, { choices: [{ delta, finish_reason }], timings }) {
  if (delta.reasoning_content) {
    reply.reasoning_content += delta.reasoning_content;
    turn.querySelector(".thought").hidden = false;
    turn.querySelector(".thought div").append(delta.reasoning_content);
  }
  if (delta.content) showText(turn, (reply.content += delta.content));
  if (timings) turn.querySelector("footer").textContent = summary(timings, finish_reason);
}

function setAnswering(controller) {
  answering = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function ask(text) {
  const conversation = messages;
  const question = { role: "user", content: text };
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const request = {
    messages: [...conversation, question],
    reasoning_effort: $("effort").value || null,
    temperature: $("temperature").value === "" ? null : Number($("temperature").value),
  };
  showText(addTurn("user"), text);
  const turn = addTurn("assistant");
  turn.ariaBusy = "true";
  $("turns").scrollTop = $("turns").scrollHeight;
  setAnswering(new AbortController());
  try {
    for await (const chunk of complete(request, answering.signal)) following(() => showChunk(turn, reply, chunk));
  } catch (error) {
    const isStopped = answering.signal.aborted;
    turn.classList.toggle("failed", !isStopped);
    following(() => (turn.querySelector("footer").textContent = isStopped ? "stopped" : error.message));
    // A question that got no answer is given back, to be sent again.
    if (!isStopped && !reply.content) $("message").value ||= text;
  }
  if (reply.content) conversation.push(question, reply);
  turn.ariaBusy = "false";
  setAnswering(null);
}

export function startChat() {
  $("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const text = $("message").value;
    if (!text.trim() || answering) return;
    $("message").value = "";
    ask(text);
  });
  $("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("composer").requestSubmit();
  });
  $("stop").addEventListener("click", () => answering?.abort());
  $("clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    $("turns").replaceChildren();
    $("greeting").hidden = false;
    $("message").focus();
  });
}
