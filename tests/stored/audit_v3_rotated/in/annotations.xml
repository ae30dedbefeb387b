<annotations>
 <version>1.1</version>
 <meta><task><labels><label><name>cat</name></label><label><name>dog</name></label><label><name>truck</name></label><label><name>zebra</name></label></labels></task></meta>
 <image id="0" name="0.png" width="120" height="90">
  <box label="truck" xtl="10" ytl="10" xbr="50" ybr="50" occluded="0"/>
  <box label="dog" xtl="70" ytl="10" xbr="110" ybr="50" occluded="0" rotation="30"/>
 </image>
 <image id="1" name="1.png" width="120" height="90">
  <ellipse label="cat" cx="100" cy="75" rx="10" ry="8" occluded="0"/>
  <box label="truck" xtl="10" ytl="10" xbr="50" ybr="50" occluded="0"/>
  <box label="dog" xtl="70" ytl="10" xbr="110" ybr="50" occluded="0"/>
 </image>
</annotations>
