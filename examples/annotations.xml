<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <name>crossing</name>
      <size>76</size>
      <mode>interpolation</mode>
      <start_frame>0</start_frame>
      <stop_frame>75</stop_frame>
      <original_size>
        <width>256</width>
        <height>256</height>
      </original_size>
    </task>
  </meta>
  <track id="0" label="a red ball">
    <box frame="0" keyframe="1" outside="0" xtl="16.00" ytl="16.00" xbr="80.00" ybr="80.00"/>
    <box frame="75" keyframe="1" outside="0" xtl="166.00" ytl="31.00" xbr="230.00" ybr="95.00"/>
  </track>
  <track id="1" label="a blue block">
    <box frame="0" keyframe="1" outside="0" xtl="168.00" ytl="168.00" xbr="240.00" ybr="240.00"/>
    <box frame="75" keyframe="1" outside="0" xtl="18.00" ytl="168.00" xbr="90.00" ybr="240.00"/>
  </track>
</annotations>
