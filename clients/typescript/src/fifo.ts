/** A queue whose front is cheap to take, since shifting a long array is slow. */
export class Fifo<Item> {
  #items: Item[] = [];
  #next = 0;

  get length(): number {
    return this.#items.length - this.#next;
  }

  at(index: number): Item {
    return this.#items[this.#next + index];
  }

  push(item: Item): void {
    if (this.#next > 64 && this.#next >= this.length) {
      this.#items = this.toArray();
      this.#next = 0;
    }
    this.#items.push(item);
  }

  shift(): Item {
    const item = this.#items[this.#next];
    // The item must not outlive its use.
    this.#items[this.#next++] = undefined as Item;
    // A short queue empties often, and so keeps its array for a while.
    if (this.length === 0 && this.#next > 64) this.clear();
    return item;
  }

  /** Takes out the items that match, and returns them. */
  remove(matches: (item: Item) => boolean): Item[] {
    const all = this.toArray();
    this.#items = all.filter((it) => !matches(it));
    this.#next = 0;
    return all.filter(matches);
  }

  clear(): void {
    this.#items = [];
    this.#next = 0;
  }

  toArray(): Item[] {
    return this.#items.slice(this.#next);
  }
}
