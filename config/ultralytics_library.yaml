# An example library of stock Ultralytics models (AGPL-3.0). Nothing is downloaded: put the .pt
# files beside your copy of this file, then run
#   hrldet train router ultralytics_library.yaml MY_DATA --out my_router
labels: [person, bicycle, car, motorcycle, bus, truck]
classes: # Maps VisDrone's class names to `labels`, for the last entry and the training data.
  pedestrian: person
  people: person
  van: car
  motor: motorcycle
detectors:
  - {name: nano, kind: ultralytics, weights: yolo11n.pt, size: 640}
  - {name: small, kind: ultralytics, weights: yolo11s.pt, size: 1280}
  - {name: nano-tiled, kind: ultralytics, weights: yolo11n.pt, size: 640, tile: 640}
  - {name: rt-detr, kind: ultralytics, weights: rtdetr-l.pt}
  - {name: search, kind: search, model: visdrone}
