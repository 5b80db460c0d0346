// The list of chats, the most recent first.

import * as api from "./api.js";
import { $, button, element, patch } from "./dom.js";

const PAGE = 50;
const LONGEST_PAGE = 1000;
const STATUSES = { running: "replying", queued: "replying", waiting: "needs you" };

export class Sidebar {
  #chats = [];
  #limit = PAGE;
  #hasMore = false;

  titleOf(name) {
    return this.#chats.find((chat) => chat.name === name)?.title ?? "Untitled";
  }

  async refresh() {
    const { conversations, next } = await api.list(this.#limit);
    this.#chats = conversations.filter(({ status }) => status !== "empty");
    this.#hasMore = next !== null && this.#limit < LONGEST_PAGE;
  }

  showMore() {
    this.#limit += PAGE;
  }

  draw(current) {
    const more = this.#hasMore && element("li", {}, button("Show more", "moreChats"));
    patch($("chats"), [...this.#chats.map((chat) => this.#drawChat(chat, chat.name === current)), more]);
  }

  #drawChat({ name, status }, isCurrent) {
    const badge = status in STATUSES && element("small", {}, STATUSES[status]);
    const title = button([element("span", {}, this.titleOf(name)), badge], "open", { name }, { class: "title" });
    const actions = element("div.actions", {}, button("Rename", "rename"), button("Delete", "remove"));
    return element("li", { "aria-current": isCurrent }, title, isCurrent && actions);
  }
}
