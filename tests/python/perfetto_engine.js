// Usage: node perfetto_engine.js FOLDER < requests > replies
// Runs the WebAssembly trace processor of Perfetto's UI, which expects to be in a web worker.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], name));
const worker = { console, performance, TextDecoder, URL, Uint8Array, setTimeout, crypto };
worker.self = worker;
worker.location = { href: "http://localhost/" };
worker.WorkerGlobalScope = class {};
worker.XMLHttpRequest = class {
  open(method, name) { this.response = read(name); }
  send() {}
};
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (bytes) => process.stdout.write(bytes) };
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
