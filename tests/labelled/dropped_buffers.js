// Every Buffer and object is left to the garbage collector.
// Label: healthy
// Part: tuning
const recent = [];
let request = 0;

function receiveUpload() {
  const body = Buffer.alloc(50_000, 1);
  recent[request++ % 50] = { body, rows: Array.from({ length: 200 }, (_, row) => ({ row })) };
}

const timer = setInterval(receiveUpload, 3);
setTimeout(() => clearInterval(timer), 12_000);
