// The client's model of a run: the server's tables, and indexes and settings derived from them.
//
// The `trials` table has a row for each trial at each rung, and its first row is the baseline (round 0). `stages` has
// the auxiliary jobs, such as teacher training and sensitivity measurements. `rounds` has each finished round's winner.

import { formatAccuracy, formatCount, formatScore } from "../core/format.js";
import { TimeAxis } from "./time_axis.js";

const SCORE_METRIC = { field: "score", title: "Score", format: formatScore };
const ACCURACY_METRIC = { field: "map50_95", title: "mAP50-95", format: formatAccuracy };
const COST_FIELD_BY_OBJECTIVE = { latency: "speedup", params: "params", flops: "gflops" };

/** Apply a table's update, which holds the rows from index `start` on in columnar form. */
function mergeRows(previousRows, { start, columns }) {
  const fields = Object.keys(columns);
  const newRows = columns[fields[0]].map((_, index) => {
    const row = {};
    for (const field of fields) row[field] = columns[field][index];
    return row;
  });
  return previousRows.slice(0, start).concat(newRows);
}

export class Run {
  #timeAxis;
  #rungFronts;

  /**
   * @param {string} name
   * @param {object} detail The response of `api/runs/NAME/detail`. Its `setup` is null until a queued run starts.
   * @param {Run} [previousRun] The state whose cursor was sent. `detail` has only the rows that it lacks.
   */
  constructor(name, detail, previousRun) {
    this.name = name;
    this.cursor = detail.cursor;
    this.summary = detail.summary;
    this.setup = detail.setup;
    this.messages = detail.messages;
    this.bestNetwork = detail.network;
    this.classMetricsBySplit = detail.class_metrics;
    this.comparisonCells = detail.cells;
    this.#rungFronts = detail.rung_fronts;

    this.tables = { trials: [], stages: [], rounds: [] };
    for (const [table, update] of Object.entries(detail.tables)) {
      this.tables[table] = mergeRows(previousRun?.tables[table] ?? [], update);
    }
    const rows = this.tables.trials;
    this.baseline = rows[0];
    this.best = rows.find((row) => row.name === detail.best);
    this.candidateRows = rows.slice(1);
    this.rowsByRound = Map.groupBy(this.candidateRows, (row) => row.round);
    this.rowsByTrial = Map.groupBy(rows, (row) => row.trial_id); // each list is indexed by rung
    this.winnerByRound = new Map(this.tables.rounds.map((winner) => [winner.round, winner]));

    this.lastRung = (this.setup?.schedule.rungs?.length ?? 1) - 1; // of a round; finalists get one more
    this.choices = (this.setup?.options ?? []).flatMap(([site, options]) =>
      options.map((option) => `${site}=${option}`),
    );
    this.front = this.summary.front.map((point, index) => ({
      ...point,
      row: rows.find((row) => row.name === point.name),
      status: detail.messages.point_statuses[index],
      exportCommand: detail.exports[index],
    }));
    if (this.baseline && this.measuresLatency) this.baseline.speedup = 1; // its row predates the latency measurements
  }

  get measuresLatency() {
    return this.setup.config.objective === "latency";
  }

  /** Whether this is a run of `ghostgraft finetune`, whose baseline is the model that it started from. */
  get isFineTuning() {
    return this.summary.selection_policy === "finetune";
  }

  /** Whether `select` can deliver another of its models. */
  get isSelectable() {
    return this.summary.state === "finished" && !this.summary.comparison && !this.isFineTuning;
  }

  /** The costs that the Pareto front's points have. Delivery times them whatever the objective is. */
  get frontCostFields() {
    return this.front[0]?.speedup ? [...new Set(["speedup", ...this.setup.costs])] : this.setup.costs;
  }

  /** The field of a trial's row that holds the objective's cost. */
  get objectiveCostField() {
    return COST_FIELD_BY_OBJECTIVE[this.setup.config.objective];
  }

  /** Whether the result is a Pareto front, rather than the model with the best score. */
  get deliversFront() {
    return this.isMultiObjective || this.summary.selection_policy === "greedy_front";
  }

  /** Whether trials are promoted by Pareto rank. The policy `greedy_front` promotes by score. */
  get isMultiObjective() {
    return this.summary.selection_policy === "multi_objective";
  }

  /** The `field`, `title` and `format` of the metric by which views rank trials. */
  get rankingMetric() {
    return this.isMultiObjective ? ACCURACY_METRIC : SCORE_METRIC;
  }

  /** Whether the Pareto front's accuracy now comes from the held-out validation images. */
  get hasHoldoutResults() {
    return this.summary.held_out > 0 && Boolean(this.summary.test);
  }

  get inheritsWeights() {
    return this.setup.config.protocol === "inherit";
  }

  /** Whether each round adds one choice to the previous round's winner. Other strategies change many choices. */
  get extendsWinners() {
    return this.setup.config.strategy === "greedy";
  }

  /** Whether trials start from earlier students' weights, so that those of one rung differ in total training. */
  get isProgressive() {
    return this.setup.config.strategy === "progressive";
  }

  /** `--max-drop` in mAP, rather than in points. */
  get allowedDrop() {
    return this.summary.max_drop / 100;
  }

  /** False if even a model with an mAP of 0 is within the allowed drop. */
  get hasEffectiveDropLimit() {
    return this.allowedDrop < this.baseline.map50_95;
  }

  /** Distinguishes this run from a later one with the same name. */
  get startTime() {
    return (this.tables.stages[0] ?? this.baseline)?.started;
  }

  /** The indices of a round's rungs, without the finalists' rung. */
  get rungs() {
    return this.setup.schedule.rungs.map((_, rung) => rung);
  }

  /** Each trial's row at the highest rung that it reached. */
  get latestTrialRows() {
    return [...this.rowsByTrial.values()].map((rows) => rows.at(-1));
  }

  get jobs() {
    return [...this.tables.stages, ...this.tables.trials];
  }

  /** One row for each checkpoint interval of the teacher's training. */
  get teacherRows() {
    return this.tables.stages.filter((row) => row.kind === "teacher");
  }

  /** The baseline, then the rounds' winners. Unless `extendsWinners`, only those that improved the best score. */
  get winnerPath() {
    const path = [this.baseline];
    for (const { trial_id } of this.winnerByRound.values()) {
      const winner = this.rowsByTrial.get(trial_id)?.[this.lastRung];
      if (winner && (this.extendsWinners || winner.score > path.at(-1).score)) path.push(winner);
    }
    return path;
  }

  get timeAxis() {
    this.#timeAxis ??= new TimeAxis(this.jobs);
    return this.#timeAxis;
  }

  /**
   * Return the rows of one rung that are non-dominated in cost and mAP50-95, the cheapest first.
   * @param {string} costField One of `setup.costs`.
   * @param {number} rung
   */
  getRungFront(costField, rung) {
    return this.#rungFronts[costField][rung].map((index) => this.tables.trials[index]);
  }

  /** @param {object} row A row of the trials table. Returns undefined if it is not on the Pareto front. */
  findFrontPoint(row) {
    return this.front.find((point) => point.row === row);
  }

  /** @param {object} row A row of the trials table. True if its trial has a row at a higher rung. */
  wasPromoted(row) {
    return this.rowsByTrial.get(row.trial_id).at(-1) !== row;
  }

  /** @param {number} rung Under `scratch`, earlier rungs have had only part of the baseline's training. */
  isComparableToBaseline(rung) {
    return this.inheritsWeights || rung >= this.lastRung;
  }

  /** @param {number} rung */
  getRungLabel(rung) {
    return rung > this.lastRung ? "Final" : `Rung ${rung}`;
  }

  /** @param {object} row A row of the trials table. Its training includes that of the students it started from. */
  formatTotalTraining(row) {
    if (!this.isProgressive) return this.formatTraining(row.rung);
    const ownRows = this.rowsByTrial.get(row.trial_id).slice(0, row.rung + 1);
    const getParentRow = ({ parent }) => this.rowsByTrial.get(parent)?.[0];
    let steps = ownRows.reduce((sum, ownRow) => sum + ownRow.steps, 0);
    for (let ancestor = getParentRow(ownRows[0]); ancestor; ancestor = getParentRow(ancestor)) steps += ancestor.steps;
    return formatCount(steps, "distillation step");
  }

  /** @param {number} rung Gives the cumulative training at its end, such as `80 distillation steps`. */
  formatTraining(rung) {
    const { rungs: stepsByRung, finish: finalSteps, epoch: stepsPerEpoch } = this.setup.schedule;
    const completedSteps = [...stepsByRung, finalSteps].slice(0, rung + 1);
    const totalSteps = completedSteps.reduce((sum, steps) => sum + steps);
    if (!this.inheritsWeights) return formatCount(Math.ceil(totalSteps / stepsPerEpoch), "epoch");
    return totalSteps ? formatCount(totalSteps, "distillation step") : "no distillation";
  }
}
