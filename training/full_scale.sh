#!/usr/bin/env bash
# The papers' experiments at full scale. NOT YET RUN: they need GPUs and days, and the settings are
# starting points. Each resumes when run again. DATA has its authors' original layout.
#
#   training/full_scale.sh visdrone|dronevehicle|coco DATA OUT [OPTION ...]   e.g. --preset paper
#   training/full_scale.sh rsod|nwpu|dior DATA OUT
set -euo pipefail
name=$1 data=$2 output_directory=$3
shift 3

# Arguments: the hours on four GPUs, as in HRL-Det's section 4.2; the survey size; other options.
train_search() {
  [[ -e $output_directory/model.safetensors ]] ||
    torchrun --standalone --nproc-per-node "${GPUS:-gpu}" --no-python \
      hrldet train search "$data" --out "$output_directory" \
      --minutes $(($1 * 60)) --survey-size "$2" "${@:3}"
  hrldet eval "$data" --model "$output_directory" --json "$output_directory/val.json"
}

# Argument: the hours for training the detectors.
train_router() {
  [[ -e $output_directory/detectors/library.yaml ]] ||
    hrldet train detector "$data" --out "$output_directory/detectors" \
      --specialist each --minutes $(($1 * 60))
  hrldet train router "$output_directory/detectors" "$data" --out "$output_directory/router" \
    --minutes 240 --method dqn --size paper --reward trc-paper --price 0
}

case $name in
  visdrone) train_search 36 1280 "$@" ;;
  dronevehicle) train_search 48 832 "$@" ;;
  coco) train_search 72 640 "$@" ;;
  rsod) train_router 5 ;;
  nwpu) train_router 8 ;;
  dior) train_router 100 ;;
  *) echo "unknown recipe $name; the top of $0 lists them" >&2 && exit 2 ;;
esac
