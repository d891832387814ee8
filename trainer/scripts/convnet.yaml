lr: {low: 1e-3, high: 1.0}
momentum: {low: 0.0, high: 0.97}
batch_size: {low: 16, high: 512}
dropout: {low: 0.0, high: 0.6}
gamma: {low: 0.5, high: 1.0}
