// The time axis of a run's plots: time since the first job, without the long gaps in which no job ran.

import { selectTimeUnit } from "../core/format.js";

const MAX_GAP_SECONDS = 120;

export class TimeAxis {
  #origin;
  #unit;
  /** The omitted gaps, each with its `start` as a Unix time and its length in `seconds`. */
  gaps = [];

  /** @param {Array<{started: number, seconds: number}>} jobs In any order. */
  constructor(jobs) {
    const orderedJobs = jobs.toSorted((left, right) => left.started - right.started);
    this.#origin = orderedJobs[0]?.started ?? 0;
    let lastEnd = this.#origin;
    for (const job of orderedJobs) {
      const idleSeconds = job.started - lastEnd;
      if (idleSeconds > MAX_GAP_SECONDS) this.gaps.push({ start: lastEnd, seconds: idleSeconds });
      lastEnd = Math.max(lastEnd, job.started + job.seconds);
    }
    this.#unit = selectTimeUnit(this.getElapsedSeconds(lastEnd));
    this.title = `Time (${this.#unit.symbol})`;
  }

  /** @param {number} unixTime */
  getElapsedSeconds(unixTime) {
    let elapsed = unixTime - this.#origin;
    for (const gap of this.gaps) {
      if (unixTime > gap.start) elapsed -= gap.seconds;
    }
    return elapsed;
  }

  /** @param {number} unixTime Converted to a coordinate, in the unit that `title` names. */
  getPosition(unixTime) {
    return this.getElapsedSeconds(unixTime) / this.#unit.seconds;
  }

  /** @param {{started: number, seconds: number}} job */
  getEndPosition(job) {
    return this.getPosition(job.started + job.seconds);
  }
}
