format: memmapdict/2
store: {id: "23b57adaba6314fad09bb28984e323fd", generation: 0, tied: [[["model", "head.weight"], ["model", "embed.weight"]]]}
batch_size: []
x-memmapdict-structure: '[[["model"],["state_dict",["OrderedDict","",["dict","version",1]],"embed.weight",["at","embed.weight"],"bias",["at","bias"],"head.weight",["at","head.weight"]]],[["state","0''"],["dict","step",["at","step"]]],[["state"],["dict",0,["at","0''"],"0",["at","0"]]],[["learned"],["tuple",["at","0"],["at","1"],null]],[["rows"],["objects",["at","0"],["at","1"]]],[[],["dict","model",["at","model"],"state",["at","state"],"plain",["list",null,true,["int","0x400000000000000000"],0.1,["float","inf"],["complex",0.0,1.0],"\u00e9''",["str","7aCA"],["bytes","/w=="],["bytearray","YQ=="],["range",1,7,2],["tuple"],["dict"],["Counter",30,2],["Size",2],["scalar","float32",["bytes","AAAAPw=="]],["texts","U",[2],"a","bc"]],"learned",["at","learned"],"alpha",["at","alpha"],"rows",["at","rows"],"betas",["at","betas"],"epoch",["at","epoch"],"best",["at","best"],"name",["at","name"]]],[["state","0"],["leaf","array"]],[["learned","0"],["leaf","parameter"]],[["learned","1"],["leaf","frozen"]],[["alpha"],["leaf","grad"]],[["rows","0"],["leaf","array"]],[["rows","1"],["leaf","array"]],[["betas"],["leaf","tuple",["float","int"]]],[["epoch"],["leaf","int"]],[["best"],["leaf","scalar"]]]'
fields:
  model:
    fields:
      embed.weight: bfloat16[3, 2]
      bias: float32[2]
      head.weight: bfloat16[3, 2]
  state:
    fields:
      "0'":
        fields:
          step: float32
      "0": int64[3, 2]
  learned:
    fields:
      "0": float32[1]
      "1": float32[1]
  alpha: float32[1]
  rows:
    fields:
      "0": float64[1]
      "1": float64[2]
  betas: float64[2]
  epoch: int64
  best: float16
  name: str
...
