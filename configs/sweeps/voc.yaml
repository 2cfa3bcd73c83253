# The SMILe paper's VOC table.
splits: [1, 2, 3]
shots: [1, 5, 10]
seeds: 10
rows:
  - {name: PDC, config: "pdc/vit_b_voc_{shots}shot.py"}
  - {name: PDC + SMILe, config: "pdc_smile/vit_b_voc_{shots}shot.py", baseline: PDC}
  - {name: AGCM, config: "agcm/r101_voc_{shots}shot.py"}
  - {name: AGCM + SMILe, config: "agcm_smile/r101_voc_{shots}shot.py", baseline: AGCM}
  - {name: FSCE, config: "fsce/r101_voc_{shots}shot.py"}
  - {name: FSCE + SMILe, config: "fsce_smile/r101_voc_{shots}shot.py", baseline: FSCE}
  - {name: DiGeo, config: "digeo/r101_voc_{shots}shot.py"}
  - {name: DiGeo + SMILe, config: "digeo_smile/r101_voc_{shots}shot.py", baseline: DiGeo}
  - {name: imTED, config: "imted/vit_b_voc_{shots}shot.py"}
