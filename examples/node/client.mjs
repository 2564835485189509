// A connection to each node, opened again when it is lost, and the routes to topics.
import { Connection } from "./connection.mjs";
import { check, retry, unwrap } from "./errors.mjs";

export class Client {
  #connections = new Map();
  #clusterId;
  #closed = false;

  /** `address` is HOST:PORT. `login` may have `name`, `user` and `password`. */
  constructor(address = "127.0.0.1:7450", login = {}) {
    const { hostname, port } = new URL(`tailrace://${address}`);
    this.dialled = { host: hostname.replace(/^\[|\]$/g, ""), port: Number(port || 7450) };
    this.login = login;
  }

  /** A node with an empty host is at the address that was dialled. */
  async connect(node) {
    check(!this.#closed, "CLOSED", "the client is closed");
    const { host, port } = node?.host ? node : this.dialled;
    const key = `${host}:${port}`;
    let connection = this.#connections.get(key);
    if (!connection || connection.closed) {
      this.#connections.set(key, (connection = new Connection({ host, port }, this.login)));
    }
    const { cluster_id } = await connection.welcome;
    this.#clusterId ??= cluster_id;
    check(cluster_id === this.#clusterId, "OTHER_CLUSTER", `${key} has another data folder now`);
    return connection;
  }

  /** Sends any request to any node, with retries. */
  request(type, values) {
    return retry(async () => (await this.connect()).request(type, values));
  }

  /** Creates a topic, unless it exists: a retry cannot tell who created it. */
  async createTopic(name, partitions = null, settings = {}) {
    const list = Object.entries(settings).map(([name, value]) => ({ name, value }));
    await this.request("CreateTopic", { name, partitions, settings: list }).catch((error) => {
      if (error.code !== "TOPIC_EXISTS") throw error;
    });
  }

  /** The topic's id, and the node that leads each of its partitions. */
  async route(topic) {
    const { nodes, topics } = await this.request("Metadata", { topics: [topic], create: false });
    const { topic_id, leaders } = unwrap(topics[0]);
    return { topic_id, leaders: leaders.map((id) => nodes.find((node) => node.node_id === id)) };
  }

  close() {
    this.#closed = true;
    for (const connection of this.#connections.values()) connection.close("the client is closed");
  }
}
