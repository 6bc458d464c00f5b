# The shipped models, each at several costs. training/default_library.py trains the selector.
classes:
  pedestrian: person
  people: person
  OtherVehicle: other-vehicle
detectors:
  - {name: visdrone-fastest, modality: visible, kind: search, model: visdrone, survey_size: 416, zooms: 1, glimpses: 45}
  - {name: visdrone-fast, modality: visible, kind: search, model: visdrone, survey_size: 576, zooms: 2, glimpses: 85}
  - {name: visdrone, modality: visible, kind: search, model: visdrone}
  - {name: visdrone-fine, modality: visible, kind: search, model: visdrone, survey_size: 960, zooms: 5, glimpses: 240}
  - {name: hit-uav-fast, modality: thermal, kind: search, model: hit-uav, survey_size: 640, glimpses: 70}
  - {name: hit-uav, modality: thermal, kind: search, model: hit-uav}
