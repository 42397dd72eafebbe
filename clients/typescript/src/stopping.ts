// Turns SIGTERM and SIGINT into a graceful stop of the consumers that a program awaits with `consume`.
// The signal would have ended the program. So if the program has no listener of its own, and runs on
// once those consumers have stopped, the signal is raised again.

import type { Consumer } from "./consumer.js";

const SIGNALS = ["SIGTERM", "SIGINT"] as const;
/** The program has this long to clean up after its consumers. */
const CLEAN_UP_MS = 3000;

const consumers = new Set<Consumer>();

export async function stopOnSignal(consumer: Consumer): Promise<void> {
  // It goes first, to count the listeners that remove themselves when they are called.
  if (!process.listeners("SIGTERM").includes(onSignal))
    SIGNALS.forEach((name) => process.prependListener(name, onSignal));
  consumers.add(consumer);
  try {
    await consumer.wait();
  } finally {
    consumers.delete(consumer);
    if (consumers.size === 0) stopListening();
  }
}

function onSignal(name: NodeJS.Signals): void {
  stopListening();
  const stopped = Promise.allSettled([...consumers].map((consumer) => consumer.stop()));
  if (process.listenerCount(name) > 0) return;
  const raise = (): void => {
    // A loop may have started the consumers again.
    stopListening();
    process.kill(process.pid, name);
  };
  void stopped.then(() => setTimeout(raise, CLEAN_UP_MS).unref());
}

function stopListening(): void {
  SIGNALS.forEach((name) => process.off(name, onSignal));
}
