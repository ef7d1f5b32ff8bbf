image: lab.png
resolution: 0.05
origin: [5, -2, 1.5707963267948966]
negate: 0
occupied_thresh: 0.65
free_thresh: 0.196
