name: {w1: hall}
add: {रसोई: [3.5, 6]}
