// Keeps 200 Buffers of 100,000 bytes.
const pending = [];

function receiveUpload() {
  pending.push(Buffer.alloc(100_000, 1));
}

for (let request = 0; request < 200; request++) receiveUpload();
