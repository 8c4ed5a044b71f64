"""A training loop that a DataLoader feeds from spawned workers. Prints what PyTorch says that it holds."""

import json
import os

import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.zeros(1024)  # line: __getitem__


def train():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(Samples(), 8, num_workers=2, multiprocessing_context="spawn"):
        optimizer.zero_grad()
        model(batch.cuda()).sum().backward()
        optimizer.step()  # line: train
    figures = [torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()]
    print(json.dumps(figures), flush=True)
    os._exit(0)


if __name__ == "__main__":
    train()
