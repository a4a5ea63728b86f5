#!/usr/bin/env bash
# Prints a chat prompt: a long list for the model to read, and a question about it.
set -euo pipefail
goods=(apples bolts candles flour lamps nails paper rope salt tea wool)
echo '<|im_start|>system'
echo 'You keep a warehouse in Lisbon. This is what it holds.'
for shelf in $(seq 90); do
    echo "Shelf $shelf holds ${goods[shelf * 7 % ${#goods[@]}]}."
done
echo '<|im_end|>'
echo '<|im_start|>user'
echo 'Tell me in one sentence what kinds of goods the warehouse holds.<|im_end|>'
echo '<|im_start|>assistant'
