// Types for `tsc --checkJs`. The browser does not load this file.

/** (x, y) in full-resolution pixels. */
type Point = [x: number, y: number];
type Box = [left: number, top: number, right: number, bottom: number];
type Rgb = number[];
type Scalar = string | number | boolean | null | undefined;
type Query = Record<string, Scalar>;
/** Element content. Null, undefined, false and "" are omitted. */
type Child = Node | Scalar | Child[];
type Definition = [term: string, text: Child, tooltip?: string | null];
type SelectOption = [value: string, label: string];

type TagName = keyof HTMLElementTagNameMap;
/** The element type of a "tag.class.class" selector. */
type ElementOf<S extends string> = S extends `${infer Tag}.${string}`
  ? ElementOf<Tag>
  : HTMLElementTagNameMap[S & TagName];
type ElementProperties<E> = Partial<Omit<E, "style">> & { style?: Partial<CSSStyleDeclaration> };

/** The hooks of the page that is currently displayed. */
interface Page {
  /** Reload the data after the study has changed. */
  refresh?(): Promise<void>;
  /** Return true if the page has handled `key`. */
  handleKey?(key: string): boolean | undefined;
  /** Discard a partly typed shortcut, because the page has lost the keyboard focus. */
  handleBlur?(): void;
  /** Return a message if leaving the page now would lose input. */
  getUnsavedWarning?(): string | undefined;
  /** Whether the page is reopened if the reviewer's name changes. */
  dependsOnReviewer?: boolean;
  dispose?(): void;
}
type PageOpener = (main: HTMLElement, parameters: Record<string, string>) => Promise<Page>;
/** Called as an undo starts. `request` is fulfilled if the correction has been undone. */
type UndoListener = (request: Promise<void>) => unknown;

/** A correction tool, while it is selected. */
interface Tool {
  hint: Child;
  handleClick(point: Point): void;
  handleMove?(point: Point): void;
  handleKey?(key: string): boolean;
  getUnsavedWarning?(): string | undefined;
  /** Called after the page has loaded new details of its slide. */
  refresh?(): void;
  finish?(): void;
  dispose?(): void;
}

interface LayerState {
  /** The coloring column of each enabled layer by id ("" for the default). Omit for the defaults. */
  enabled?: Record<string, string>;
  /** The names of the hidden classes, by layer id. */
  hidden?: Record<string, string[]>;
}

type EditKind = "region" | "compartment" | "core" | "vessel";
/** Also the class of a status badge. */
type UnitState = "failed" | "to-review" | "waiting" | "reviewed" | "done";

// Responses of the server; wsi/viewer/routes.py maps each endpoint to its Python function.

interface ServerState {
  title: string;
  reviewers: string[];
  standalone_slide: string | null;
  version: string;
  review_count: number;
  is_measuring: boolean;
  is_writing: boolean;
  is_stale: boolean;
  training: TrainingState;
  error: string | null;
}

interface TrainingState {
  phase: "training" | "predicting" | null;
  error: string | null;
}

interface CompartmentStatus {
  classes: { name: string; color: Rgb; drawing_count: number; dice: number | null }[];
  model: { left_out: string; data: string } | null;
  /** In descending priority. */
  slides: {
    name: string;
    status: string | null;
    note: string | null;
    priority: number | null;
    drawing_count: number;
  }[];
  slide_count: number;
  finished_count: number;
  training: TrainingState;
}

interface CohortColumn {
  name: string;
  label: string;
  description: string;
  values: Scalar[];
  is_number: boolean;
}

interface Cohort {
  columns: CohortColumn[];
  default_columns: string[];
  review_counts: number[];
  has_thumbnail: boolean[];
}

interface QueueItem {
  slide: string;
  analysis: string;
  core_at: Point | null;
  region: string | null;
}

interface Queue {
  items: QueueItem[];
  unfinished_count: number;
}

/** One analysis's result for a slide, core or region. */
interface ReviewUnit extends QueueItem {
  /** A digest of the displayed values, which identifies the unit in a decision. */
  version: string;
  core: string | null;
  /** For a registration, the slide to which this one is aligned. */
  reference: string | null;
  patient: string | null;
  status: string | null;
  corrections: string | null;
  reviewed_by: string | null;
  review_reason: string | null;
  measurements: Definition[];
  scores: string[] | null;
  proposal: string | null;
  is_stale: boolean;
  is_leaf: boolean;
  is_reviewable: boolean;
  can_accept: boolean;
}

interface Core {
  x: number;
  y: number;
  diameter_px: number;
  missing?: boolean;
}

/** The row of a corrupt correction file has only `state` and `reason`. */
interface CorrectionRow {
  state: string;
  reason: string | null;
  kind?: "verdict" | EditKind;
  original_core?: string | null;
  id?: string;
  slide?: string;
  core?: string | null;
  region?: string | null;
  who?: string;
  when?: string;
  note?: string | null;
  correction?: string;
  x?: number;
  y?: number;
}

interface LayerDescription {
  id: string;
  title: string;
  kind: "cores" | "annotations" | "map" | "objects";
  is_default: boolean;
  analysis?: string;
  columns?: Record<string, string>;
  endpoint?: "annotations" | "regions" | "drawings" | "tissue";
}

interface SlideSize {
  width?: number;
  height?: number;
  mpp?: number | null;
  /** Set if the slide file cannot be read. */
  error?: string;
}

interface SlideDetails extends SlideSize {
  name: string;
  patient: string | null;
  metadata: Record<string, Scalar>;
  result_version: string;
  image_version: string;
  cores_version: string;
  unfinished: string[];
  warnings: string[];
  units: ReviewUnit[];
  cores: Record<string, Core>;
  edits: string[];
  classes: string[];
  compartment_classes: string[];
  sections: { name: string; problems: string[] }[];
  layers: LayerDescription[];
  corrections: CorrectionRow[];
  vessel_edits: { add: boolean; at: Point }[];
  counting_frames: { id: string; frame: number; table: string; box: Box }[];
}

interface AnnotationProperties {
  name?: string;
  classification: { name: string; color: Rgb };
  values?: Definition[];
  /** Set for a shape that is labeled on the image and listed in the legend. */
  landmark?: { label: string; value: string };
}
type Annotation = GeoJSON.Feature<GeoJSON.Geometry, AnnotationProperties>;

interface SampleIndex {
  countable: Record<string, { side_um: number; slides: string[] }>;
  samples: {
    id: string;
    when: string;
    table: string;
    side_um: number;
    field_count: number;
    marked_counts: Record<string, number>;
  }[];
}

interface CountingField {
  slide: string;
  box: Box;
  is_blind: boolean;
  markable_rings: Point[][];
  unanalyzed_rings: Point[][];
  saved_points: Point[] | null;
  draft_points: Point[] | null;
  /** A digest of `saved_points`. */
  version: string;
  /** A digest of the draft that was loaded. */
  draft_version: string;
}

interface ValidationSample {
  rule: string;
  fields: CountingField[];
}

/** The body of the "draft" and "mark" requests. */
interface MarksRequest {
  id: string;
  who: string;
  frame: number;
  version: string;
  points: Point[];
}

type CountColumn = "n_marked" | "n_found" | "n_marked_and_found" | "n_found_and_marked";

interface FieldCounts extends Record<CountColumn, number> {
  field: number;
  slide: string;
  left: number;
  top: number;
  right: number;
  bottom: number;
  is_blind: boolean;
}

interface Agreement {
  table: string;
  counts: FieldCounts[];
  omitted: [field: number, reason: string][];
  metrics: [name: string, value: string, interval: string | null, intervalLabel: string][];
  paragraph: string | null;
}

interface GetResponses {
  state: ServerState;
  cohort: Cohort;
  queue: Queue;
  corrections: CorrectionRow[];
  slide: SlideDetails;
  slide_size: SlideSize;
  tissue: Annotation[];
  regions: Annotation[];
  drawings: Annotation[];
  compartments: CompartmentStatus;
  annotations: Annotation[];
  object_style: {
    classes: string[];
    colors: Rgb[];
    limits: [low: number, high: number] | null;
    min_zoom: number;
    steps_per_px: number;
  };
  outlines: ArrayBuffer;
  measurements: { geometry: GeoJSON.Geometry; values: Definition[] } | null;
  density_scale: {
    limits: [low: number, high: number] | null;
    unit: string;
    max_native_zoom: number;
  };
  map_scale: { low: number; high: number };
  samples: SampleIndex;
  sample: ValidationSample;
  agreement: Agreement;
}
