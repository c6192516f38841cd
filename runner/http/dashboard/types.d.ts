// The parts of the API's responses that the dashboard reads. `/v1/openapi.json` describes them in full.

/** The parameters of a URL. */
type Query = Record<string, string>;
type QueryChanges = Record<string, string | number | boolean | null | undefined>;

interface List<Item> {
  items: Item[];
  next: string | null;
}

interface Identity {
  org: string;
  operator: boolean;
}

interface FunctionInfo {
  name: string;
  version: number;
  deployed_at: string;
  template: { name: string };
  settings: object;
  snapshot?: { taken: "after_start" | "before_start"; reason: string };
  invocations?: Record<string, number>;
}

interface Version {
  version: number;
  deployed_at: string;
  current: boolean;
}

interface Traffic {
  responses: number;
  server_errors: number;
  errors: number;
  starts: Record<string, number>;
  p50_ms: number | null;
  p99_ms: number | null;
  pool: { warm: number; busy: number; live: number; queued: number };
}

interface TrafficHistory {
  step_seconds: number;
  steps: { ends_at: string; traffic: Traffic | null }[];
  total: Traffic;
}

interface Snapshot {
  id: string;
  name: string | null;
  kind: string;
  automatic: boolean;
  stored_bytes: number;
  created_at: string;
}

interface Sandbox {
  id: string;
  state: string;
  failure: string | null;
  function: string | null;
  version: number | null;
  session: string | null;
  node: string;
  template: { name: string };
  labels: Record<string, string>;
  copy_of: { sandbox: string; snapshot: string } | null;
  created_at: string;
  active_at: string;
}

interface FileEntry {
  name: string;
  kind: string;
  bytes: number;
  mode: string;
  modified_at: string;
}

interface Message {
  status?: number;
  method?: string;
  path?: string;
  headers: Record<string, string | string[]>;
  body: string;
  encoding: string;
  bytes?: number;
  truncated: boolean;
}

interface Invocation {
  id: string;
  function: string;
  trigger: string;
  session: string | null;
  caller: string | null;
  state: string;
  attempts: number;
  error: string | null;
  request: Message | null;
  response: Message | null;
  created_at: string;
  due_at: string | null;
  next_attempt_at: string | null;
  waits_for: string | null;
  ended_at: string | null;
  callback: { url: string; state: string; attempts: number; error: string | null; next_attempt_at: string | null } | null;
}

interface Subscription {
  name: string;
  url: string;
  pending: number;
  failed: number;
  error: string | null;
}

interface AuditEntry {
  id: string;
  time: string;
  action: string;
  target: string;
  session: string | null;
  key: string | null;
  key_name: string | null;
  operator: boolean;
  fields: string[];
  created: string[];
  outcome: string;
}

interface Host {
  id: string;
  name: string;
  state: string;
  is_drained: boolean;
  address: string | null;
  version: string;
  runtime: string | null;
  sandboxes: number;
  live_sandboxes: number;
  memory: string;
}

interface LogEntry {
  time: string;
  version: number;
  sandbox: string;
  stream: string;
  text: string;
  egress?: { destination: string; request: string | null; rule: string; outcome: string };
}

interface LogPage {
  items: LogEntry[];
  next: string;
  previous: string | null;
  nodes?: string[];
}
