// Every tenth upload's Buffer stays in a Map. The others are left to the garbage collector.
// Label: leak
// Part: tuning
const pending = new Map();
let request = 0;

function receiveUpload() {
  const body = Buffer.alloc(100_000, 1); // LEAK in receiveUpload
  if (request++ % 10 === 0) pending.set(request, body);
}

const timer = setInterval(receiveUpload, 3);
setTimeout(() => clearInterval(timer), 12_000);
